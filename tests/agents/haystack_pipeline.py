"""Haystack: a retrieval pipeline, used as a tool by its agent."""

import os
from pathlib import Path

from haystack import Document, Pipeline
from haystack.components.agents import Agent
from haystack.components.builders import ChatPromptBuilder
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.components.generators.utils import print_streaming_chunk
from haystack.components.retrievers.in_memory import InMemoryBM25Retriever
from haystack.dataclasses import ChatMessage
from haystack.document_stores.in_memory import InMemoryDocumentStore
from haystack.tools import tool

store = InMemoryDocumentStore()
store.write_documents(
    [Document(content=line) for line in set(Path(os.environ["DATA_DIR"], "notes.txt").read_text().split())]
)
template = [ChatMessage.from_user("{% for d in documents %}{{ d.content }}{% endfor %} Question: {{ query }}")]
rag = Pipeline()
rag.add_component("find", InMemoryBM25Retriever(store, top_k=3))
rag.add_component("prompt", ChatPromptBuilder(template, required_variables="*"))
rag.add_component("llm", OpenAIChatGenerator())
rag.connect("find", "prompt.documents")
rag.connect("prompt", "llm")


@tool
def ask_notes(query: str) -> str:
    """Answer from the notes."""
    return rag.run({"query": query})["llm"]["replies"][0].text


agent = Agent(chat_generator=OpenAIChatGenerator(), tools=[ask_notes], streaming_callback=print_streaming_chunk)
print(agent.run(messages=[ChatMessage.from_user("What is new?")])["last_message"].meta)
