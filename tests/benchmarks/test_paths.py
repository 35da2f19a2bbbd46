import json
import sys

import pytest

from benchmarks import soak
from benchmarks.paths.__main__ import main, row
from benchmarks.paths.catalogue import CASES, Place
from benchmarks.paths.features import agent_for
from benchmarks.paths.isolation import provider
from benchmarks.paths.workload import Job, Plan
from treadle import ModelError


@pytest.mark.parametrize(
    "group",
    [
        "protocol/",
        "run/",
        "strategy/",
        "feature/",
        "through/",
        pytest.param("store/,log/", marks=pytest.mark.needs("initdb")),
        pytest.param("command/", marks=pytest.mark.needs("temporal")),
    ],
)
def test_every_path_runs_and_gets_the_right_answer(group, tmp_path):
    file = tmp_path / "paths.json"
    code = main(["--only", group, "--tiny", "--repeat", "1", "--json", str(file)])
    figures = {k: v["ms"]["treadle"][0] for k, v in json.loads(file.read_text())["paths"].items()}
    assert {name: ms for name, ms in figures.items() if not isinstance(ms, float)} == {}
    assert list(figures) == [name for name in CASES if name.startswith(tuple(group.split(",")))]
    assert code == 0


def test_a_row_compares_with_the_best_peer_that_did_the_job():
    ms = {"treadle": (2.0, 10.0), "a": (8.0, 90.0), "b": (9.0, 50.0), "c": (1.0, "failed")}
    result = {"sizes": [5, 50], "unit": "steps", "ms": ms | {"d": (None, None)}}
    assert row("p", result) == "| p | 5 steps | 2 | 10 | 5.0x | a, b | 8 | 50 | 4.0x, 5.0x |"


async def test_the_provider_refuses_a_wrong_result(tmp_path):
    with provider(tmp_path) as urls:
        async with agent_for(Place(*urls, tmp_path), Job()) as agent:
            with pytest.raises(ModelError, match="Wrong result"):
                await agent.run(Plan(expect="something else").prompt)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
async def test_the_soak_does_every_kind_of_run(capsys):
    await soak.main(["--runs", str(sum(soak.Traffic.MIX.values())), "--samples", "2"])
    rows = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [sample["runs"] for sample in rows] == [50, 100]
    assert all(sample["sockets"] and sample["resident MB"] for sample in rows)
