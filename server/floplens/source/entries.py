"""The ways into a project that may build a class: its documented runs, its scripts and its functions."""

import ast
import difflib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice, pairwise
from pathlib import Path

from floplens.source import classes, commands, launches, project, text
from floplens.source.imports import project_imports
from floplens.source.inlining import calls_in
from floplens.source.launches import (
    DEFAULTS,
    DOCUMENTED,
    FUNCTION,
    MAIN_BLOCK,
    OTHER_SCRIPT,
    PROFILING,
    Entry,
)
from floplens.source.listing import CONFIGURATION, project_files
from floplens.source.notebooks import is_notebook
from floplens.source.outline import Outline
from floplens.source.scenario import Source

MAX_SCRIPTS = 60
MAX_VARIANTS = 40
MAX_CONFIG_BYTES = 2**16
ENDINGS = (".py", *CONFIGURATION, *launches.LAUNCHERS)
"""Of the files that may be a way into a project, or part of one."""

_CONFIG_PATH = re.compile(r"(conf|cfg|option|recipe|exp|hparam|setting|preset)\w*[/\\].*\.py$", re.IGNORECASE)
_TRAINING = re.compile(
    r"train(?!ed)|^(main|run|fit|finetune)(?!_(test|eval|infer|demo|download))", re.IGNORECASE
)
_USING = re.compile(r"test|eval|infer|demo|predict|export|convert|sampl|generat|detect|visual|debug|tiny|toy")
_PROFILER = re.compile(r"\b(ptflops|thop|fvcore|torchinfo|torchsummary|torchstat|calflops|torchprofile)\b")
_PROFILES = re.compile(
    r"^[^#\n]*(profil|summary|complexity|count|flop|\bstat)\w*\(", re.IGNORECASE | re.MULTILINE
)
_PLACEHOLDER = re.compile(r"\$?\{[^}]*}|\$\w+|<[^>]*>|\[[^]]*]|\b[A-Z_]{4,}\b|x{3,}")
_TAKES_CONFIG = re.compile(r"-c|--?(config|cfg)([-_](file|path))?")
_VARIANT = re.compile(r"--\w*(model|arch|net|name|size|variant)")
_BY_NAME = re.compile(r"\b(import_module|__import__|locate|instantiate|spec_from_file_location)\(")
_RUNS = re.compile(r"__main__|parse_args\(|^[\w.]+ *= *[\w.]+\(|^(for|with) ", re.MULTILINE)


def _with_config(entry: Entry, config: str) -> Entry:
    """In the place of a placeholder, as in `--config <file>`."""
    words = list(entry.words)
    for at, (option, value) in enumerate(pairwise(entry.words), 1):
        if config and _TAKES_CONFIG.fullmatch(option) and _PLACEHOLDER.fullmatch(value):
            words[at] = os.path.relpath(config, entry.folder)
    return entry._replace(words=words)


class Entries:
    def __init__(self, source: Outline, buffers: text.Buffers, runs: Sequence[Entry]):
        """`runs` are the user's own."""
        self._source, self._home, self._buffers, self._runs = source, source.home, buffers, runs
        self.texts: dict[str, str] = {}
        """Of the files that were looked at."""
        self._closures: dict[str, frozenset[str]] = {}

    def _text(self, path: str) -> str:
        if path not in self.texts:
            self.texts[path] = ""
            with suppress(OSError, SyntaxError):
                if path.endswith(".py") or is_notebook(path) or os.path.getsize(path) < MAX_CONFIG_BYTES:
                    self.texts[path] = text.read(path, self._buffers)
        return self.texts[path]

    @cached_property
    def _files(self) -> list[str]:
        found = project_files(self._home.root, self._home.path, ENDINGS).files
        return [path for path in found if not self._is_test(path)]

    def _is_test(self, path: str) -> bool:
        """An experiment may be named as one is."""
        is_named_so = project.TEST_PATH.search(self._relative(path))
        return bool(is_named_so) and not all(
            call in self._text(path) for call in ("parse_args(", ".backward(")
        )

    def _relative(self, path: str) -> str:
        return path[len(self._home.root) + 1 :]

    @cached_property
    def launchers(self) -> list[str]:
        """The pages before the shell scripts, and the outermost first."""
        found = (path for path in self._files if path.lower().endswith(launches.LAUNCHERS))
        return sorted(found, key=lambda path: (not path.lower().endswith(".md"), path.count(os.sep), path))

    @cached_property
    def _configs(self) -> list[str]:
        settings = (".yaml", ".yml", ".json", ".toml", ".gin")
        found = (
            path
            for path in self._files
            if path.lower().endswith(settings) or _CONFIG_PATH.search(self._relative(path))
        )
        return [
            path for path in found if not os.path.basename(path).startswith(("_", "pyproject", "environment"))
        ]

    @cached_property
    def _documented(self) -> list[Entry]:
        found: dict[tuple[str, ...], Entry] = {}
        for each in launches.documented(self._home.root, self.launchers):
            words = [self._filled_in(word, each.folder) for word in commands.split(each.command)]
            written = Source(each.file, each.line, each.command)
            rank = DOCUMENTED if self._trains(each.script, words) else OTHER_SCRIPT
            found.setdefault(
                (each.folder, *words), Entry(words, each.folder, each.script, rank, written=written)
            )
        return list(found.values())

    def _filled_in(self, word: str, folder: str) -> str:
        """A config's path such as `configs/DATASET/model.yaml` becomes the first that it may stand for."""
        option, equals, path = word.rpartition("=")
        if not path.lower().endswith((*CONFIGURATION, ".py")) or os.path.exists(os.path.join(folder, path)):
            return word
        pattern = os.path.normpath(os.path.join(folder, _PLACEHOLDER.sub("*", path)))
        beside = os.path.join(os.path.dirname(pattern), "*" + os.path.splitext(pattern)[1])
        configs = sorted(self._configs)
        matches = fnmatch.filter(configs, pattern)
        if not matches and os.path.dirname(path):  # it has been renamed since
            matches = difflib.get_close_matches(pattern, fnmatch.filter(configs, beside), 1)
        return option + equals + os.path.relpath(matches[0], folder) if matches else word

    def _trains(self, script: str, words: Sequence[str] = ()) -> bool:
        name = os.path.basename(script).lower()
        is_for_use = re.search(
            r" --((test|eval|evaluate|submission)([-_]only)?|infer\w*|(phase|mode)[ =]test)( |$)",
            " ".join(words),
        )
        by_code = re.search(r"\.(backward|fit)\(", self._text(script)) and not _USING.search(name)
        return bool(_TRAINING.search(name) or by_code) and not is_for_use

    def _closure(self, script: str) -> frozenset[str]:
        if script not in self._closures:
            home = project.home_of(script, self._home.root)
            home = home._replace(first=[os.path.dirname(script), *home.first])
            self._closures[script] = project_imports(home, self._buffers).files | {script}
        return self._closures[script]

    def _makers(self, name: str) -> list[str]:
        tree = text.parse(self._source.text, self._home.path)
        found = classes.factories(tree, self._source.classes)
        return [name, *(factory for factory, (_, cls) in found.items() if cls == name)]

    def _mentions(self, content: str, makers: Sequence[str]) -> bool:
        """Whether a command or a config names the class, one of its factories, or its module."""
        stem = os.path.splitext(os.path.basename(self._home.path))[0]
        words = [
            word for word in (*makers, stem) if word.lower() not in ("model", "models", "net", "network")
        ]
        pattern = "|".join(map(re.escape, [*words, f"{stem}.{makers[0]}"]))
        return bool(re.search(rf"(?<![a-z])({pattern})", content, re.IGNORECASE))

    def _is_named(self, entry: Entry, makers: Sequence[str]) -> bool:
        given = commands.parse(entry.words).arguments
        paths = [os.path.normpath(os.path.join(entry.folder, word.rpartition("=")[2])) for word in given]
        configs = (path for path in (*paths, entry.config) if path in self._configs)
        return self._mentions(" ".join([*given, *map(self._text, configs)]), makers)

    def _likeliest_config(self, makers: Sequence[str]) -> str:
        def unlikely(path: str) -> tuple[bool, ...]:
            is_code = (
                path.endswith(".py") and os.path.join(os.path.dirname(path), "__init__.py") in self._files
            )
            is_for_use = bool(_USING.search(self._relative(path).lower()))
            return is_code, not self._mentions(self._text(path), makers), is_for_use

        return min(self._configs[:200], key=unlikely, default="")

    def _undocumented(self, config: str) -> Iterator[Entry]:
        own = self._home.path
        scripts = [path for path in self._files if path.endswith(".py") and path not in self._configs]
        scripts = [path for path in scripts if path == own or _RUNS.search(self._text(path))]
        scripts += [own] * is_notebook(own)
        scripts.sort(key=lambda path: (path != own, not self._trains(path)))
        for path in scripts[:MAX_SCRIPTS]:
            content = self._text(path)
            is_in_package = os.path.join(os.path.dirname(path), "__init__.py") in self._files
            is_smoke_test = is_in_package and "def forward(" in content and "parse_args(" not in content
            if not _RUNS.search(content) or (is_smoke_test and path != own):
                continue
            trains = self._trains(path) and bool(re.search(r"\.(step|fit)\(", content) or path != own)
            usual = MAIN_BLOCK if path == own else OTHER_SCRIPT
            profiles = _PROFILER.search(content) and _PROFILES.search(content)
            rank = DEFAULTS if trains else PROFILING if profiles else usual
            has_argv = bool(config) and "sys.argv[1]" in content
            folder = (
                self._home.root
                if os.path.basename(os.path.dirname(path)) in ("tools", "scripts")
                else os.path.dirname(path)
            )
            words = [os.path.relpath(path, folder), *[config] * has_argv]
            yield Entry(words, folder, path, rank, config)

    def _functions(self, makers: Sequence[str]) -> Iterator[Entry]:
        """Those of other files that call the class, and that no model's code is part of."""
        calling = re.compile(rf"(?<!class )\b({'|'.join(map(re.escape, makers))})\(")
        paths = (path for path in self._files if path.endswith(".py") and path != self._home.path)
        for path in (path for path in paths if calling.search(self._text(path))):
            for call, function, cls in calls_in(text.parse_file(path, self._buffers) or ast.Module([], [])):
                if (
                    function
                    and text.last_name(call.func) in makers
                    and not (cls and classes.method(cls, "forward"))
                ):
                    name = f"{cls.name}.{function.name}" if cls else function.name
                    yield Entry(
                        [os.path.relpath(path, self._home.root)], self._home.root, path, FUNCTION, call=name
                    )

    def to(self, name: str) -> list[Entry]:
        """Those that may build that class, the most trusted first."""
        if project.is_installed(self._home.path) or not name.isidentifier():
            return []
        makers = self._makers(name)
        is_named = partial(self._is_named, makers=makers)
        config = self._likeliest_config(makers)
        pairs = ((entry, _with_config(entry, config)) for entry in self._documented)
        documented = [filled for _, filled in sorted(pairs, key=lambda pair: pair[0] != pair[1])]
        every = [*self._runs, *documented, *self._undocumented(config), *self._functions(makers)]
        imports = re.compile(rf"import .*\b{re.escape(name)}\b")

        def may_build(entry: Entry) -> bool:
            if entry.script == self._home.path and entry.rank >= MAIN_BLOCK:
                return any(
                    f"{maker}(" in self._source.text.replace(f"class {maker}(", "") for maker in makers
                )
            files = self._closure(entry.script)
            return (
                self._home.path in files
                or is_named(entry)
                or any(imports.search(self._text(f)) for f in files)
            )

        def is_namesakes(entry: Entry) -> bool:
            """Whether it imports another file's class of that name, and not the source."""
            files = self._closure(entry.script)
            return self._home.path not in files and any(f"class {name}(" in self._text(f) for f in files)

        def may_look_up(entry: Entry) -> bool:
            return any(_BY_NAME.search(self._text(path)) for path in self._closure(entry.script))

        ranked = sorted(every, key=lambda entry: (is_namesakes(entry), entry.rank, not is_named(entry)))
        likely = list(filter(may_build, ranked))
        if any(entry.rank <= DEFAULTS for entry in likely):
            return likely
        return [each for each in ranked if each in likely or (each.rank <= DEFAULTS and may_look_up(each))]

    def _with_other_configs(self, entry: Entry) -> Iterator[tuple[str, Entry]]:
        """By their names, for an entry that reads one. They are those that lie beside it."""
        named = {os.path.normpath(os.path.join(entry.folder, word)): word for word in entry.words[1:]}
        takes_one = re.search(r"""add_argument\(.*["']-*(config|cfg)["']""", self._text(entry.script))
        own = next((path for path in named if path in self._configs), entry.config if takes_one else "")
        for path in sorted(self._configs) if own else ():
            if os.path.dirname(path) == os.path.dirname(own):
                other = os.path.relpath(path, entry.folder)
                words = [other if word == named.get(own) else word for word in entry.words]
                written = entry.written if path == own else None
                yield Path(path).stem, entry._replace(words=words, config=path, written=written)

    def variants(self, name: str) -> dict[str, Entry]:
        """The author's runs of that class, each by its config or by what sets its command apart."""
        entries = [entry for entry in self.to(name) if entry.rank <= OTHER_SCRIPT]
        found: dict[str, Entry] = {}
        for entry in entries:
            kin = [
                set(pairwise(other.words))
                for other in entries
                if other.script == entry.script and other.written
            ]
            own = (
                pair for pair in pairwise(entry.words) if kin[1:] and not all(pair in each for each in kin)
            )
            options = sorted(
                (" ".join(pair) for pair in own if pair[0][:2] == "--" != pair[1][:2]),
                key=lambda words: not _VARIANT.match(words),
            )
            by_command = [(" ".join(options[:2]), entry)] if options and entry.written else []
            for label, variant in list(self._with_other_configs(entry)) or by_command:
                found.setdefault(label, variant)
        return dict(islice(found.items(), MAX_VARIANTS))
