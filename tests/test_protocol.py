import runpy
from pathlib import Path


def test_the_extension_has_the_servers_records():
    script = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / "write_protocol.py"))
    assert script["TARGET"].read_text(encoding="utf-8") == script["typescript"]()
