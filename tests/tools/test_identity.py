"""What makes two calls the same one, and that a secret in them stays hidden."""

from decimal import Decimal
from uuid import UUID, uuid4

import pydantic
import pytest

from treadle import Agent, Context, ScriptedModel, Tool, tool
from treadle.plugins.kit import redacted
from treadle.testing import tool_call


class Vault(pydantic.BaseModel):
    words: list[pydantic.SecretStr] | None = None
    label: str = ""

    @pydantic.field_serializer("label")
    def masked(self, label):
        return "?"


def rotate(phrase: pydantic.SecretStr, vault: Vault | None = None): ...


@pytest.mark.parametrize(
    "other",
    [
        {"phrase": "b", "vault": {}},
        {"phrase": "a", "vault": {"words": ["x"]}},
        {"phrase": "a", "vault": {"label": "y"}},
    ],
)
async def test_calls_that_differ_only_in_a_masked_value_are_different(other):
    made = tool(rotate, once_per=["phrase", "vault"])
    one, two = made.validate({"phrase": "a", "vault": {}}), made.validate(other)
    assert made.plain(one) != made.plain(two)
    assert await made.effect_name(one, Context()) != await made.effect_name(two, Context())


async def test_two_spellings_of_one_value_name_one_effect():
    @tool(once_per=["order", "amount"])
    def refund(order: UUID, amount: Decimal): ...

    order = "0a1b2c3d-0000-4000-8000-00000000abcd"
    one = refund.validate({"order": order, "amount": "5.0"})
    two = refund.validate({"order": order.upper(), "amount": "5.00"})
    assert await refund.effect_name(one, Context()) == await refund.effect_name(two, Context())


class Rotate(Tool):
    approval, redact = True, ("label",)
    run = staticmethod(rotate)


@pytest.mark.parametrize("made", [Rotate(), tool(rotate, approval=True, redact=["label"])])
async def test_a_secret_under_an_ordinary_name_is_shown_to_nobody(made):
    shown = []

    def audit(host):
        host.on_audit(shown.append)

    def approver(request):
        shown.append(request)
        return True

    sent = {"phrase": "plum-1", "vault": {"words": ["plum-2"], "label": "plum-3"}}
    model = ScriptedModel(tool_call(made, **sent, typo=1), tool_call(made, **sent), "Done.")
    await Agent(model, tools=[made], approver=approver, plugins=[audit]).run("Go")
    assert len(shown) >= 3
    assert "plum" not in repr(shown)


def test_every_spelling_of_a_secret_field_is_hidden():
    class Lock(pydantic.BaseModel):
        digits: pydantic.Secret[int] = pydantic.Field(
            validation_alias=pydantic.AliasChoices("digits", "d")
        )

    def open_lock(lock: Lock): ...

    assert {"digits", "d"} == set(tool(open_lock).redact)


async def test_a_made_up_field_does_not_give_an_effect_a_new_name():
    class Payout(pydantic.BaseModel):
        cents: int
        id: UUID = pydantic.Field(default_factory=uuid4)

    @tool(once_per=["payout"])
    def pay(payout: Payout): ...

    calls = [pay.validate({"payout": {"cents": cents}}) for cents in (5, 5, 6)]
    one, same, other = [await pay.effect_name(call, Context()) for call in calls]
    assert one == same != other


def test_a_hidden_field_is_hidden_under_its_aliases():
    class Payee(pydantic.BaseModel):
        iban: str = pydantic.Field(validation_alias=pydantic.AliasChoices("iban", "to"))
        password: str = pydantic.Field(alias="p")
        name: str = pydantic.Field(alias="n")

    @tool(redact=["iban"])
    def pay(payee: Payee): ...

    plain = pay.plain(pay.validate({"payee": {"to": "NO93", "p": "plum", "n": "Ada"}}))
    assert redacted(plain, pay.redact)["payee"] == {
        "to": "[redacted]",
        "p": "[redacted]",
        "n": "Ada",
    }


@pytest.mark.parametrize("extra", ["ignore", "allow"])
def test_an_approver_sees_no_default_that_an_alias_has_replaced(extra):
    class Order(pydantic.BaseModel, extra=extra):
        count: int = pydantic.Field(1, validation_alias=pydantic.AliasChoices("count", "n"))

    @tool
    def buy(order: Order): ...

    assert buy.plain(buy.validate({"order": {}})) == {"order": {"count": 1}}
    assert buy.plain(buy.validate({"order": {"n": 90}})) == {"order": {"n": 90}}
