"""Takes a new customer from a form to a first check-in. It needs no key: see the README."""

import json
import os
import re
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from treadle import Agent, Context, Flow, ModelAdapter, Workflow, tool

LEDGER = Path("ledger.txt")
"""Stands in for the billing system and the mail server. Each effect adds a line."""


@dataclass
class Customer:
    company: str
    email: str


@dataclass
class Signature:
    by: str


class Patterns(ModelAdapter):
    """Stands in for a model. It takes the first address, and names the company after its domain."""

    name = "patterns"

    async def stream(self, request):
        found = re.search(r"[\w.+-]+@([\w-]+)(\.[\w-]+)+", request.messages[0].text)
        company, email = (found[1].title(), found[0]) if found else ("", "")
        yield json.dumps({"company": company, "email": email})


extractor = Agent(
    os.environ.get("TREADLE_MODEL") or Patterns(),
    name="extractor",
    instructions="Find the customer's company and e-mail address in this form.",
    output=Customer,
)


def record(line: str) -> None:
    with LEDGER.open("a", encoding="utf-8") as ledger:
        print(line, file=ledger)


@tool(approval=True)
def provision(company: str, context: Context) -> str:
    """Open a paid account."""
    record(f"account for {company}")
    return f"account-{context.idempotency_key[-6:]}"


def send_mail(to: str, text: str) -> None:
    """Send an e-mail."""
    record(f"mail to {to}: {text}")


async def onboard(flow: Flow, form: str) -> str:
    """Paste a sign-up form that has an e-mail address."""
    customer = (await flow.run(extractor, form)).output
    if not await flow.ask(f"Is this {customer.company}, at {customer.email}?", bool):
        customer = await flow.ask("Who is it?", Customer)
    await flow.call(send_mail, to=customer.email, text="Please sign the contract.")
    try:
        signature = await flow.receive("signed", Signature, timeout=timedelta(days=14))
    except TimeoutError:
        return f"{customer.company} did not sign."
    account = await flow.call(provision, company=customer.company)
    await flow.sleep(float(os.environ.get("CHECK_IN_SECONDS", "10")))  # A week, in real life.
    await flow.call(send_mail, to=customer.email, text=f"How is {account} going, {signature.by}?")
    return f"{customer.company} has {account}."


onboarding = Workflow(onboard, store="onboarding.db")
