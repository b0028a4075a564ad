"""An async LangGraph that fans out with Send, checkpoints to SQLite and is watched through astream_events."""

import asyncio
import operator
import uuid
from typing import Annotated, TypedDict

from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Send

model = ChatOpenAI(model="gpt-4o")


class State(TypedDict):
    topics: list[str]
    drafts: Annotated[list[str], operator.add]


async def plan(state):
    return {"topics": (await model.ainvoke("Topics?")).content.split()[:3]}


async def draft(topic):
    return {"drafts": [(await model.ainvoke(f"Write about {topic}")).content]}


def edit(state):
    return {"drafts": [model.invoke(f"Merge {state['drafts']}").content]}


async def main():
    builder = StateGraph(State).add_node(plan).add_node(draft).add_node(edit)
    builder.add_edge(START, "plan").add_edge("draft", "edit")
    builder.add_conditional_edges("plan", lambda state: [Send("draft", topic) for topic in state["topics"]])
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        graph, config = builder.compile(saver), {"configurable": {"thread_id": str(uuid.uuid4())}}
        async for event in graph.astream_events({"drafts": []}, config):
            print(event["event"], event["run_id"], getattr(event["data"].get("chunk"), "content", ""))
        state = await graph.aget_state(config)
        print(state.values, state.created_at, state.config)


asyncio.run(main())
