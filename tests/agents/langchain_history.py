"""An LCEL chain with fallbacks, a rate limiter and an in-memory vector store, run as a batch and as a stream."""

import os
from pathlib import Path

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.rate_limiters import InMemoryRateLimiter
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

notes = Path(os.environ["DATA_DIR"], "notes.txt").read_text().splitlines()
store = InMemoryVectorStore.from_texts(notes, OpenAIEmbeddings(check_embedding_ctx_length=False))
store.dump("store.json")
limiter = InMemoryRateLimiter(requests_per_second=40, check_every_n_seconds=0.01)
retired = ChatOpenAI(
    model="gpt-3", base_url=f"{os.environ['WORLD_URL']}/v1/", default_query={"v": "0"}, timeout=1e-4, max_retries=0
)
model = retired.with_fallbacks([ChatOpenAI(model="gpt-4o", rate_limiter=limiter)])
prompt = ChatPromptTemplate.from_template("{context}\n{question}")
chain = {"context": store.as_retriever(), "question": RunnablePassthrough()} | prompt | model | StrOutputParser()

for index, answer in chain.batch_as_completed(["Who?", "What?", "When?", "Why?"], {"max_concurrency": 3}):
    print(index, answer)
for word in chain.stream("How?"):
    print(word, end="|")
