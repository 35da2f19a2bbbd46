import pytest

from treadle import StoreError
from treadle.plugins import Audit


async def test_a_step_that_cannot_be_audited_runs_once_the_trail_is_mended(deploy, world):
    mended = []

    async def flow(flow, to: str):
        try:
            return await flow.call(world.pay, to=to)
        except Exception:
            return "given up"

    workflow = deploy(flow, plugins=[Audit(lambda record: mended[0])])
    with pytest.raises(StoreError, match="audit record of pay"):
        await workflow.run("ada", session="s")
    assert world.done == []
    mended.append(True)
    assert (await workflow.session("s").resume()).output == "receipt 1"
