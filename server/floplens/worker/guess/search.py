"""Finds a scenario for a class: the author's, that of a model which contains it, or a guess."""

import ast
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from torch import nn

from floplens.source import classes, comments, project, text, vocabulary
from floplens.source.classes import Definition
from floplens.source.evidence import IN_DOCS, IN_FILE, IN_FUNCTION, IN_TESTS, NO_USE, Evidence, Use
from floplens.source.inlining import HOLE
from floplens.source.launches import DOCUMENTED, FUNCTION, MAIN_BLOCK
from floplens.source.relations import Relations
from floplens.source.scenario import FOUND, GUESSED, Scenario, Source, shapes_in
from floplens.worker.guess.arguments import Call, Hints
from floplens.worker.guess.calling import Caller, weaker
from floplens.worker.guess.followed import Following
from floplens.worker.guess.preparing import prepared, written_out
from floplens.worker.guess.project_texts import ProjectTexts
from floplens.worker.guess.toys import is_far_smaller, is_in_main_block
from floplens.worker.guess.trial import Found, Trials
from floplens.worker.guess.variants import variants
from floplens.worker.scenario.failures import plain_message
from floplens.worker.scenario.step import Step
from floplens.worker.tracing.simulation import NeedsValues

WORK_A_WAY = 30_000
"""For one way of building a class, with the search for its input."""
WORK_FOR_CONTAINERS = 40_000
WORK_A_CLASS = 150_000
MAX_WAYS = 5
MAX_CONTAINERS = 3


def _only_wraps(step: Step, name: str) -> bool:
    """Whether the model hands its input on to an instance of that class which has all its parameters."""
    modules, calls = step.layers.modules, step.layers.calls
    inner = next((call for call in calls if type(modules[call.layer]).__name__ == name), None)
    if inner is None or inner.inputs[:1] != calls[0].inputs[:1]:
        return False
    return len([*modules[inner.layer].parameters()]) == len([*step.subject.model.parameters()])


def _doubted(scenario: Scenario, why: Source) -> Scenario:
    return scenario._replace(origin=GUESSED, ours=["variant", *scenario.ours], notes=[why, *scenario.notes])


class Search:
    """In one file: the source, or with `within` one that has a parent of the source's classes."""

    def __init__(
        self,
        trials: Trials,
        texts: ProjectTexts,
        definitions: Sequence[Definition],
        following: Following | None,
        within: str | None = None,
    ) -> None:
        self.following = following
        self.trials, self.texts = trials, texts
        self.context = context = trials.context
        self.definitions = definitions
        self.within = within
        self.home = project.home_of(within, context.home.root) if within else context.home
        self._tried: dict[str, Found] = {}
        self._others: dict[str, Search] = {}
        self._began = trials.spent
        self._building: set[str] = set()

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.home, self.context.buffers, self.context.module_name, self.texts.mentioning)

    @cached_property
    def relations(self) -> Relations:
        return Relations(self.evidence.tree, self.definitions)

    @cached_property
    def hints(self) -> Hints:
        known = classes.names_in(self.evidence.tree.body)
        configs = [name for name in (*known.bases, *known.imports) if vocabulary.CONFIG_CLASS.search(name)]
        defaults = self.relations.defaults()
        layers = [name for name in self.relations.roots_first() if "<" not in name]

        def values(name: str, beside: Collection[str]) -> list[str]:
            found, company = self.evidence.configured(name, beside)
            # A section that has several of a call's arguments was written for that call.
            if name.lower() in defaults and company < 3:
                found = [defaults[name.lower()]]
            return [value for value in found if value != "None"]

        return Hints(self.context.names(self.within), values, layers, configs, self._built_text)

    def roots_first(self) -> list[str]:
        return self.relations.roots_first()

    def inside(self, name: str) -> set[str]:
        return self.relations.reach(name)

    def class_of(self, name: str) -> str:
        name = name.partition("(")[0]
        return self.relations.builds.get(name, name).rpartition(".")[2]

    def is_model(self, name: str) -> bool:
        """A class that cannot be loaded counts as one, so that the reason is reported."""
        try:
            cls = None if "<" in name else self.context.names().evaluate(name)
        except (Exception, SystemExit):
            return True
        return not isinstance(cls, type) or issubclass(cls, nn.Module)

    def _makers(self, name: str) -> list[str]:
        return [name, *self.relations.factories_of(name)]

    def _followed(self, name: str, rank: int, is_whole: bool = False) -> list[Use]:
        """Calls of the class itself, or with `is_whole` of the models that contain it."""
        if self.following is None:
            return []
        makers = self._makers(name)
        uses = self.following.uses(name, rank, lambda own: self.evidence.at(own.sources, makers, own.values))
        return [use for own, use in uses if (own != name) == is_whole]

    def in_order(self) -> list[str]:
        """Outermost first. A base class that the author builds comes before the classes derived from it."""
        names = self.roots_first()
        for name in list(names):
            bases = map(text.dotted, getattr(self.relations.nodes.get(name), "bases", ()))
            for base in (base for base in bases if base in names[names.index(name) :]):
                uses = self.evidence.in_file([base])
                is_built = uses and not self.evidence.in_file(self._makers(name))
                is_built = is_built and not any(use.rank == IN_FUNCTION for use in uses)
                if is_built or (self.following and self.following.is_whole(base)):
                    names.remove(base)
                    names.insert(names.index(name), base)
        return names

    def _is_toy(self, name: str, use: Use) -> bool:
        return is_in_main_block(use, self.home.path, self.evidence.tree) and is_far_smaller(
            use.model,
            self.own_defaults(name),
            lambda call: self.trials.build(Scenario(call, within=self.within)),
        )

    def _uses(self, name: str) -> Iterator[Use]:
        """From the most trusted to the least. The project is read only if the file has nothing that works."""
        makers = self._makers(name)
        own = self.evidence.in_file(makers)
        yield from self._followed(name, DOCUMENTED)
        toys = [use for use in own if use.rank == IN_FILE and self._is_toy(name, use)]
        written = [use for use in own if use.rank == IN_FILE and use not in toys]
        whole = [use for use in written if use.inputs and HOLE not in use.model]
        yield from whole
        yield from (use for use in self._followed(name, MAIN_BLOCK) if not self._is_toy(name, use))
        yield from sorted((use for use in written if use not in whole), key=lambda use: not use.inputs)
        ready = [
            Use(f"{factory}()", [], IN_FILE) for factory in makers[1:] if self.relations.is_ready(factory)
        ]
        elsewhere = self.evidence.in_project(makers)
        shown = [text for use in own + elsewhere if use.rank != IN_TESTS for text in use.inputs]
        yield from (use._replace(inputs=shown) for use in ready[:2])
        rest = [use for use in own + elsewhere if use.rank not in (IN_FILE, IN_TESTS)]
        rest[:0] = self._followed(name, FUNCTION)
        rest.sort(
            key=lambda use: (
                use.model.count(HOLE),
                not use.inputs,
                use.rank == IN_DOCS,
                use.rank != IN_FUNCTION,
            )
        )
        yield from (use._replace(inputs=use.inputs + shown) for use in rest[:3])
        # Tests build toys, so a class that has sizes of its own keeps them.
        tests = [use for use in elsewhere if use.rank == IN_TESTS][:2]
        plain = Use(name, shown + [text for use in tests for text in use.inputs], IN_TESTS + 1)
        last = [use._replace(rank=plain.rank) for use in (*toys, *tests)]
        yield from [plain, *last] if self.own_defaults(name) else [*tests, plain]

    def _built_text(self, name: str) -> str | None:
        """How to build a class that another takes as an argument."""
        if name in self._building:
            return None
        self._building.add(name)
        try:
            for use in self._uses(name):
                scenario, model = next(self._builds(Scenario(use.model, origin=FOUND, within=self.within)))
                if isinstance(model, nn.Module):
                    return scenario.model
            return None
        finally:
            self._building.remove(name)

    def _builds(self, scenario: Scenario) -> Iterator[tuple[Scenario, nn.Module | BaseException]]:
        try:
            self._call = call = Call(self.hints, written_out(scenario.model, self.hints.names))
        except (Exception, SystemExit) as error:
            yield scenario._replace(model=scenario.model.partition("(")[0]), error
            return
        build = lambda code: self.trials.build(scenario._replace(model=code))  # noqa: E731
        for code, model in variants(call, build, lambda: self.trials.may_go_on):
            origin = weaker(
                scenario.origin, GUESSED if call.guessed else FOUND if call.slots else scenario.origin
            )
            self._call = call
            yield (
                scenario._replace(model=code, origin=origin, ours=call.ours, is_invented=call.is_invented),
                model,
            )

    def _called(self, scenario: Scenario, model: nn.Module, use: Use) -> Found:
        names = self.context.names(self.within)
        scenario, model = prepared(self.context, scenario, model, use)
        inputs = {written_out(given, names): given for given in use.inputs[:MAX_WAYS]}
        trusted = (
            use.rank == IN_FILE and bool(use.sources) and scenario.origin == FOUND and not scenario.notes
        )
        found = Caller(self.trials, scenario, model, use).find(list(inputs), trusted)
        more = (
            self.evidence.sources_of_inputs.get(inputs.get(found.scenario.input or "", ""), ())
            if inputs
            else ()
        )
        sources, is_tests = (
            [*dict.fromkeys([*use.sources, *more])],
            use.rank >= IN_TESTS and bool(use.sources),
        )
        scenario = found.scenario._replace(sources=sources, is_from_a_test=is_tests)
        return found._replace(scenario=_doubted(scenario, use.doubt) if use.doubt else scenario)

    def _attempt(self, scenario: Scenario, use: Use) -> Found:
        """Builds it, guessing the arguments that are missing, and looks for its input."""
        key = str((scenario, use.steps, use.sizes, use.arguments, use.doubt))
        if key not in self._tried:
            self.trials.allow(2 * WORK_A_WAY)
            self.context.clean()
            for built, model in self._builds(scenario):
                if isinstance(model, BaseException):
                    found = Found(built._replace(input=None), model)
                else:
                    call, allowed = self._call, self.trials.allowed
                    self.trials.allow(WORK_A_WAY // (2 if call.slots else 1))
                    found = self._called(built, model, use)
                    self.trials.allowed = allowed
                    if found.error is not None:
                        call.learn(found.error)
                if (
                    key not in self._tried
                    or found.error is None
                    or found.progress > self._tried[key].progress
                ):
                    self._tried[key] = found
                if found.error is None or found.is_certain:
                    break
        return self._tried[key]

    def _may_go_on(self) -> bool:
        return self.trials.is_within(self._began + WORK_A_CLASS)

    def _by_itself(
        self, name: str, uses: Sequence[Use] | Iterator[Use], best: Found | None = None
    ) -> Found | None:
        for _, use in zip(range(MAX_WAYS + 2), uses, strict=False):
            if best is not None and not self._may_go_on():
                break
            found = self._attempt(Scenario(use.model, origin=FOUND, within=self.within), use)
            if found.is_certain and not self.within:
                return found
            if found.error is None and found.step is not None:
                if self.within or name in self.trials.covered(found.step):
                    return found
            elif best is None or found.progress > best.progress:
                best = found
        return best

    def _containers(self, name: str) -> Iterator[Found]:
        """Models that may contain the class: from the file's factories, then from other files."""
        relations = self.relations
        untried = [
            f
            for f in relations.factories_containing(name)
            if not any(f"'{f}()'" in key for key in self._tried)
        ]
        for factory in untried[:MAX_CONTAINERS]:
            found = self._attempt(Scenario(f"{factory}()", origin=FOUND, within=self.within), NO_USE)
            yield found._replace(anchor="" if self.within else factory)
        if "<" not in name and not self.own_defaults(name) and not self.relations.factories_of(name):
            yield from self._owners(name, 2)

    def in_file(self, path: str) -> "Search":
        if path not in self._others:
            tree = text.parse_file(path, self.context.buffers) or ast.Module([], [])
            found = classes.module_classes(tree, project.home_of(path, self.home.root), self.context.buffers)
            self._others[path] = Search(self.trials, self.texts, found, None, path)
        return self._others[path]

    def _owners(self, name: str, depth: int) -> Iterator[Found]:
        for owner in self.evidence.owners(name)[:MAX_CONTAINERS]:
            other = self.in_file(owner.path)
            if owner.path == self.context.home.path or owner.name not in other.relations.classes:
                continue
            # The outermost model of that file has the author's sizes.
            roots = [root for root in other.roots_first() if owner.name in {root, *other.inside(root)}]
            try:
                self.context.names(owner.path)
            except (Exception, SystemExit):
                continue
            written = comments.read(text.read(owner.path, self.context.buffers), other.evidence.tree)
            for scenario in (scenario for root, scenario in written.scenarios if root in roots):
                yield other.complete(scenario._replace(within=owner.path, line=0))._replace(anchor="")
            for root in dict.fromkeys([roots[0], owner.name]):
                uses = list(other._uses(root))
                if depth and len(uses) == 1 and not other.own_defaults(root):
                    yield from other._owners(root, depth - 1)
                if self._may_go_on() and (result := other._by_itself(root, uses[:2])) is not None:
                    yield result._replace(anchor="")

    def for_class(self, name: str) -> Found:
        self._began, self.trials.was_hurried = self.trials.spent, False
        found = self._beside_the_scripts(name, self._for_class(name))
        notes = [self.following.notes[name]] if self.following and name in self.following.notes else []
        if self.texts.limit and not found.scenario.sources:
            words = f"The search for the author's calls stopped at its limit of {self.texts.limit}."
            notes.append(f"{words} List folders of data in .gitignore.")
        if self.trials.was_hurried:
            notes.append("The search for a scenario ran out of time. The setting `timeout` gives it more.")
        own = [*found.scenario.notes, *(Source("", 0, note) for note in notes)]
        return found._replace(scenario=found.scenario._replace(notes=own)) if notes else found

    def _beside_the_scripts(self, name: str, found: Found) -> Found:
        """Says so if it only stands in for the model of the project's script."""
        uses = self._followed(name, DOCUMENTED) if found.error is None and found.anchor is None else []
        errors = []
        for use in uses:
            if (error := self._attempt(Scenario(use.model, origin=FOUND), use).error) is None:
                return found
            errors.append(error)
        if not errors:
            return found
        reason = plain_message(errors[0]).partition("\n")[0]
        words = f"These figures may be of another variant, since the script's own model fails: {reason}"
        return found._replace(scenario=_doubted(found.scenario, uses[0].sources[0]._replace(text=words)))

    def _for_class(self, name: str) -> Found:
        uses = [] if "<" in name else self._uses(name)
        for use in self._followed(name, DOCUMENTED, is_whole=True)[:MAX_CONTAINERS]:
            found = self._attempt(Scenario(use.model, origin=FOUND), use)
            if found.error is None and found.step is not None and name in self.trials.covered(found.step):
                own = use.model.partition("(")[0]
                if own not in self.relations.classes and _only_wraps(found.step, name):
                    break
                return found._replace(anchor=own if own in self.relations.classes else "")
        authors = []
        best = None
        for use in uses:
            use = use if use.sizes or not self.following else use._replace(sizes=self.following.sizes(name))
            authors.append(use)
            if use.rank <= IN_TESTS and len(authors) <= MAX_WAYS:
                best = self._by_itself(name, [use], best)
                if best is not None and (best.error is None or best.is_certain):
                    return best
        enough = self.trials.spent + WORK_FOR_CONTAINERS
        for found in self._containers(name):
            if found.error is None and found.step is not None and name in self.trials.covered(found.step):
                return found
            if not self._may_go_on() or self.trials.spent > enough:
                break
        if "<" in name:
            reason = "it is defined inside a function, and no model of this file has run it"
            return Found(Scenario(name.partition(".")[0], origin=GUESSED), LookupError(reason))
        best = self._by_itself(name, [use for use in authors if use.rank > IN_TESTS], best)
        return best or Found(Scenario(name, origin=GUESSED), RuntimeError(f"the forward of {name} never ran"))

    def own_defaults(self, name: str) -> str:
        """How to build the class with no value from elsewhere, if it can be."""
        try:
            call = Call(self.hints, name)
        except (Exception, SystemExit):
            return ""
        return "" if call.guessed else call.text()

    def choices(self, name: str) -> list[str]:
        factories = [
            f"{factory}()"
            for factory in self.relations.factories_of(name)
            if self.relations.is_ready(factory)
        ]
        own = [use.model for use in self.evidence.in_file(self._makers(name)) if use.rank != IN_FUNCTION]
        return [model for model in dict.fromkeys(own + factories) if HOLE not in model]

    @staticmethod
    def _needs_input(scenario: Scenario, model: nn.Module) -> bool:
        """Shapes for all the arguments that a method has leave nothing to look for."""
        code = getattr(getattr(model, scenario.method, None), "__code__", None)
        shapes = shapes_in(scenario.input or "") or ()
        is_told = code and code.co_argcount + code.co_kwonlyargcount - 1 == len(shapes)
        return scenario.input is None or bool(shapes and not scenario.resizes and not is_told)

    def _is_instance(self, scenario: Scenario) -> bool:
        try:
            return isinstance(self.context.names(scenario.within).evaluate(scenario.model), nn.Module)
        except (Exception, SystemExit, NeedsValues):
            return False

    def complete(self, scenario: Scenario) -> Found:
        """Works out the halves that the user left open."""
        self._began = self.trials.spent
        if not scenario.is_built and self._is_instance(scenario):
            scenario = scenario._replace(model=f"({scenario.model})")
        name = self.relations.builds.get(callee := scenario.model.partition("(")[0], callee)
        known = name in self.relations.classes
        if scenario.is_built:
            self.trials.allow(2 * WORK_A_WAY)
            model = self.trials.build(scenario)
            if isinstance(model, BaseException):
                return Found(scenario, model)
            shown = self._uses(name) if known and self._needs_input(scenario, model) else ()
            return self._called(
                scenario, model, NO_USE._replace(inputs=[t for use in shown for t in use.inputs])
            )
        best = None
        uses = (
            [use for use in self._uses(name) if callee == name or use.model.startswith(f"{callee}(")]
            if known
            else []
        )
        for use in [*uses[:MAX_WAYS], Use(callee, [], IN_TESTS)]:
            origin = scenario.origin if use.model in (callee, f"{callee}()") else FOUND
            found = self._attempt(scenario._replace(model=use.model, origin=origin), use)
            if best is None or found.error is None or found.progress > best.progress:
                best = found
            if found.error is None or not self._may_go_on():
                break
        assert best is not None
        return best
