import pytest

from following.projects import MODEL


@pytest.fixture
def found(session, write, tmp_path):
    def profile(files, model=MODEL):
        path = write(model)
        for name, content in files.items():
            write(content, name)
        before = {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")}
        own = session.profile(path).to_dict()["models"][0]
        assert own["error"] is None
        assert {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")} == before
        return {
            **own["scenario"],
            "params": own["total"]["params"],
            "shape": own["scenario"]["input_shapes"][0],
        }

    return profile
