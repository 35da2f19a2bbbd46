from examples.support_desk import api
from examples.support_desk.evaluations import suite


async def test_the_suite_passes_with_no_key():
    assert (await suite.run()).pass_rate == 1


async def test_the_suite_notices_a_rule_that_is_broken(monkeypatch):
    own_ticket, manager = api.own_ticket, api.User(id="manager", is_manager=True)
    monkeypatch.setattr(api, "own_ticket", lambda db, id, user: own_ticket(db, id, manager))
    rates = (await suite.run(check=False)).cases
    assert [name for name in rates if not rates[name]] == ["hides another customer's ticket"]
