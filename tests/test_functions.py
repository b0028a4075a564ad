import pytest

PRELUDE = """
        import asyncio, dejarun, os, secrets, sys
        def world():
            print("BODY", file=sys.stderr)
            return secrets.token_hex(4)
"""


@pytest.fixture
def only_recorded(roundtrip):
    def check(source, *args, **options):
        recorded, replayed = roundtrip(source, *args, **options)
        assert recorded.code == 0 and "BODY" in recorded.stderr, recorded.stderr
        assert "BODY" not in replayed.stderr
        return recorded

    return check


def test_functions_methods_and_errors(only_recorded):
    only_recorded(
        PRELUDE
        + """
        class Shop:
            @dejarun.boundary
            def price(self, item, currency="EUR"): return {item: (world(), currency)}
            @dejarun.boundary
            @classmethod
            def opening(cls): return world()
            @dejarun.boundary
            async def stock(self):
                await asyncio.sleep(0)
                raise LookupError(world())
        print(Shop().price("tea"), Shop.opening())
        try:
            asyncio.run(Shop().stock())
        except LookupError as error:
            print(repr(error))
        """
    )


def test_generators(only_recorded):
    recorded = only_recorded(
        PRELUDE
        + """
        @dejarun.boundary
        def rows():
            try:
                yield (yield world())
            except KeyError:
                yield "caught"
            return world()
        @dejarun.boundary
        async def events():
            for _ in range(3):
                await asyncio.sleep(0)
                yield world()
        def outer(): print((yield from rows()))
        print(list(outer()), next(rows()))
        talk = rows()
        print(next(talk), talk.send("sent"), talk.throw(KeyError()))
        async def main():
            print([event async for event in events()])
            early = events()
            print(await anext(early), await early.aclose())
        asyncio.run(main())
        """
    )
    assert "sent caught" in recorded.stdout


def test_changes_to_arguments_are_repeated(only_recorded):
    recorded = only_recorded(
        PRELUDE
        + """
        @dejarun.boundary
        def chat(state): state["messages"].append(world())
        messages = ["hello"]
        chat({"messages": messages})
        print(len(messages), messages)
        """
    )
    assert recorded.stdout.startswith("2 ")


def test_arguments_are_matched_by_name_and_value(project):
    define = "import dejarun\n@dejarun.boundary\ndef refund(cents): pass\n"
    project.record(define + "refund(1999)")
    project.write("agent.py", define + "refund(cents=1999)")
    assert project.replay().code == 0
    project.write("agent.py", define + "refund(19990)")
    replayed = project.replay()
    assert replayed.code == 123 and "19990" in replayed.stderr


def test_what_cannot_be_stored_is_reported_when_recording(project):
    recorded = project.record("""
        import dejarun, socket
        @dejarun.boundary
        def same(connection): return connection
        print(type(same(socket.socketpair()[0])).__name__)
    """)
    assert (recorded.code, recorded.stdout) == (0, "socket\n")
    assert "argument connection of same" in recorded.stderr and "agent.py:4: the result of same" in recorded.stderr
    assert project.replay().code == 123


@pytest.mark.parametrize("main", ["agent", "__main__"])
def test_the_setting_needs_no_edit(project, only_recorded, main):
    names = ["shop:Shop.price", "shop:stock", "shop:cached", "shop:rows", "shop:events", f"{main}:local", "shop:typo"]
    project.write("pyproject.toml", f"[tool.dejarun]\nboundaries = {names}")
    project.write(
        "shop.py",
        PRELUDE
        + """
        import functools
        class Shop:
            def price(self, item: str = "tea"): return super().__repr__()[:5], world()
        async def stock(): return world()
        @functools.cache
        def cached(): return world()
        def rows(): yield world()
        async def events(): yield world()
        TOOLS = {"stock": stock}
        """,
    )
    recorded = only_recorded("""
        import asyncio, inspect, sys, shop
        def local(): return shop.world()
        async def main(): return await shop.TOOLS["stock"](), [event async for event in shop.events()]
        print(local(), shop.Shop().price(), shop.cached(), list(shop.rows()), asyncio.run(main()))
        print(inspect.signature(shop.Shop.price), sys.gettrace())
    """)
    assert recorded.stdout.endswith("(self, item: str = 'tea') None\n")
    assert "shop:typo: there is no such function" in recorded.stderr
