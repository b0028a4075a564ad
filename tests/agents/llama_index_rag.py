"""LlamaIndex: index a folder, save and load the index, query it, then let a workflow agent use it."""

import asyncio
import os

from llama_index.core import (
    MockEmbedding,
    Settings,
    SimpleDirectoryReader,
    StorageContext,
    VectorStoreIndex,
    load_index_from_storage,
)
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI

Settings.llm = OpenAI("gpt-4o-mini", api_base=os.environ["OPENAI_BASE_URL"])
Settings.embed_model = MockEmbedding(embed_dim=8)

if os.path.exists("storage"):
    index = load_index_from_storage(StorageContext.from_defaults(persist_dir="storage"))
else:
    index = VectorStoreIndex.from_documents(SimpleDirectoryReader(os.environ["DATA_DIR"]).load_data())
    index.storage_context.persist("storage")
engine = index.as_query_engine()
answer = engine.query("What happened on the last shift?")
print(answer, [(hit.node_id, hit.metadata["file_size"]) for hit in answer.source_nodes])


def search_notes(question: str) -> str:
    """Answer a question from the notes."""
    return str(engine.query(question))


async def main():
    handler = FunctionAgent(tools=[search_notes]).run("Summarize the notes.")
    async for event in handler.stream_events():
        print(type(event).__name__, getattr(event, "delta", ""))
    print(await handler)


asyncio.run(main())
