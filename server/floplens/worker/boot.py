"""The script that starts a worker. It makes our package importable, and nothing that lies beside it."""

import importlib.util
import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    spec = importlib.util.spec_from_file_location(
        "floplens", os.path.join(os.path.dirname(here), "__init__.py")
    )
    assert spec is not None and spec.loader is not None
    sys.modules["floplens"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["floplens"])

    from floplens.worker.main import main

    main(*sys.argv[1:])
