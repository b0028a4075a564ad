"""A conversation kept with SQLAlchemy's ORM, with defaults from both Python and SQL."""

import os
import uuid
from datetime import datetime

from openai import OpenAI
from sqlalchemy import JSON, ForeignKey, create_engine, func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship


class Base(DeclarativeBase):
    pass


class Chat(Base):
    __tablename__ = "chats"
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True, default=uuid.uuid4)
    opened: Mapped[datetime] = mapped_column(server_default=func.now(), index=True)
    title: Mapped[str] = mapped_column(index=True, default="untitled")
    owner: Mapped[str] = mapped_column(index=True, default="me")
    turns: Mapped[list["Turn"]] = relationship(cascade="all, delete-orphan")


class Turn(Base):
    __tablename__ = "turns"
    id: Mapped[int] = mapped_column(primary_key=True)
    chat_id: Mapped[uuid.UUID] = mapped_column(ForeignKey("chats.id"), index=True)
    at: Mapped[datetime] = mapped_column(default=datetime.now, index=True)
    message: Mapped[dict] = mapped_column(JSON)


def converse(url):
    engine = create_engine(url)
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        recalled = session.scalars(select(Turn).order_by(func.random()).limit(3)).all()
        session.add(chat := Chat())
        for question in ("Hello", "What did we discuss?"):
            chat.turns.append(Turn(message={"role": "user", "content": question}))
            messages = [turn.message for turn in [*recalled, *chat.turns]]
            reply = OpenAI().chat.completions.create(model="gpt-4o", messages=messages)
            chat.turns.append(Turn(message=reply.choices[0].message.to_dict()))
            session.commit()
        print(chat.id, chat.opened, [(turn.id, turn.at, turn.message) for turn in chat.turns])


converse(f"sqlite:///{os.environ['DATA_DIR']}/memory.db")
converse("sqlite://")
