import pytest

from lspclient import Buffer, Editor


@pytest.fixture(scope="package")
def editor(tmp_path_factory):
    running = Editor(tmp_path_factory.getbasetemp())
    yield running
    running.close()


@pytest.fixture
def show(editor, write):
    """Opens a source, or a file that exists, in the editor."""
    buffers = []

    def open_file(source, name="model.py"):
        buffers.append(Buffer(editor, write(source, name) if isinstance(source, str) else source))
        return buffers[-1]

    yield open_file
    for buffer in buffers:
        buffer.close()
    editor.configure()
