"""A FastAPI app with its own React front end, and Treadle mounted under /chat."""

from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse

from treadle import Agent, ProxyTool, tool
from treadle.web import create_app

HERE = Path(__file__).parent


@tool(approval=True)
def book_table(guests: int, time: str) -> str:
    """Book a table at the restaurant."""
    return f"Booked for {guests} at {time}."


local_time = ProxyTool("local_time", "The time where the user is.", {}, read_only=True)
agent = Agent(name="host", tools=[book_table, local_time], store="chats.db")


@asynccontextmanager
async def lifespan(app):
    async with agent:
        yield


app = FastAPI(lifespan=lifespan)
# Every visitor is one user, which suits loopback only. Beyond it, pass `authenticate=`.
app.mount("/chat", create_app(agent, anonymous=True, can_approve=lambda user, request: True))


@app.get("/")
def page():
    return FileResponse(HERE / "index.html")


@app.get("/App.js")
def script():
    return FileResponse(HERE / "dist/App.js", media_type="text/javascript")
