import json
import sys
import warnings

import pytest

from predictor.cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", warnings.showwarning)

    def call(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["paddle-ort", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return json.loads(out) if "--json" in args else out + err

    return call
