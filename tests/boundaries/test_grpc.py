"""gRPC calls of every shape are steps, and replay with the server gone."""

import json
import time

import pytest

from dejarun._tape.reader import read

pytestmark = pytest.mark.frameworks

HEAD = """
import asyncio, os, queue, time, grpc
from google.protobuf.type_pb2 import Field
def stubs(channel):
    shapes = {"One": "unary_unary", "Many": "unary_stream", "Sum": "stream_unary", "Talk": "stream_stream"}
    return [getattr(channel, s)(f"/shop/{n}", Field.SerializeToString, Field.FromString) for n, s in shapes.items()]
KEY = [("authorization", "Bearer " + os.environ["OPENAI_API_KEY"])]
"""
BLOCKING = """
with grpc.insecure_channel(os.environ["SHOP_HOST"]) as channel:
    grpc.channel_ready_future(channel).result(timeout=30)
    one, many, total, talk = stubs(channel)
    reply, call = one.with_call(Field(name="kettle"), metadata=KEY)
    print(reply.name, call.code(), dict(call.initial_metadata())["shelf"], dict(call.trailing_metadata())["trace-bin"])
    print([each.result().name for each in [one.future(Field(name=name)) for name in "ab"]])
    for name, timeout in (("missing", 30), ("slow", 0.1)):
        try:
            one(Field(name=name), timeout=timeout)
        except grpc.RpcError as error:
            print(error.code(), error.details(), isinstance(error, grpc.Call))
    print([each.name for each in many(Field(name="all"))])
    try:
        for each in many(Field(name="missing")):
            print(each.name)
    except grpc.RpcError as error:
        print(error.code())
    endless = many(Field(name="endless"))
    print(next(endless).name, endless.cancel(), endless.code())
    print("sum", total(Field(number=n) for n in range(5)).number)
    turns = queue.Queue()
    turns.put(Field(number=1))
    for each in talk(iter(turns.get, None)):
        print("turn", each.number, each.name)
        turns.put(each if each.number < 4 else None)
"""
AWAITED = """
async def main():
    async with grpc.aio.insecure_channel(os.environ["SHOP_HOST"]) as channel:
        await channel.channel_ready()
        one, many, total, talk = stubs(channel)
        call = one(Field(name="kettle"), metadata=KEY)
        print((await call).name, await call.code(), (await call.initial_metadata())["shelf"])
        print((await call.trailing_metadata())["trace-bin"])
        print([each.name for each in await asyncio.gather(*(one(Field(name=name)) for name in "ab"))])
        for name, timeout in (("missing", 30), ("slow", 0.1)):
            try:
                await one(Field(name=name), timeout=timeout)
            except grpc.aio.AioRpcError as error:
                print(error.code(), error.details())
        print([each.name async for each in many(Field(name="all"))])
        try:
            async for each in many(Field(name="missing")):
                print(each.name)
        except grpc.RpcError as error:
            print(error.code())
        endless = many(Field(name="endless"))
        print((await endless.read()).name, endless.cancel(), await endless.code())
        call = total()
        print((await call.initial_metadata())["shelf"])
        for n in range(5):
            await call.write(Field(number=n))
        await call.done_writing()
        print("sum", (await call).number)
        turns = asyncio.Queue()
        async def said():
            yield Field(number=1)
            while (each := await turns.get()).number < 4:
                yield each
        async for each in talk(said()):
            print("turn", each.number, each.name)
            turns.put_nowait(each)
        try:
            await asyncio.wait_for(one(Field(name="slow")), 0.1)
        except TimeoutError:
            print("gave up")
asyncio.run(main())
"""


@pytest.fixture
def shop_server(project):
    from support.grpc_servers import Shop

    server = Shop()
    project.live_env["SHOP_HOST"] = server.address
    yield server
    server.stop()


@pytest.mark.parametrize("source", [BLOCKING, AWAITED], ids=["blocking", "awaited"])
def test_every_shape_of_call_replays(roundtrip, project, shop_server, source):
    recorded, _ = roundtrip(HEAD + source, between=shop_server.stop)
    for said in ("NOT_FOUND no such item", "DEADLINE_EXCEEDED", "ABORTED", "True StatusCode.CANCELLED", "sum 10"):
        assert said in recorded.stdout
    assert "turn 4" in recorded.stdout and not project.uncaptured()
    key, steps = project.keys["OPENAI_API_KEY"], project.show()["steps"]
    assert shop_server.heard[0][2]["authorization"] == f"Bearer {key}"
    stored = repr(list(read(project.tape).records))
    assert "kettle" in stored and key not in stored and shop_server.session_key not in stored
    assert [step["name"].rpartition("/")[2] for step in steps][:10] == [*["One"] * 5, *["Many"] * 3, "Sum", "Talk"]
    assert "NOT_FOUND" in json.dumps(steps[3]["error"])

    project.write("agent.py", HEAD + source.replace("range(5)", "range(1, 6)"))
    changed = project.replay()
    assert changed.code == 123 and "It is given other data" in changed.stderr


def test_what_other_threads_do_to_a_channel_replays(roundtrip, shop_server):
    source = """
import threading
channel, ready = grpc.insecure_channel(os.environ["SHOP_HOST"]), threading.Event()
channel.subscribe(lambda state: state.name == "READY" and ready.set(), try_to_connect=True)
print(ready.wait(30))
one, many, total, talk = stubs(channel)
try:
    total(Field(number=1 // n) for n in (1, 0))
except grpc.RpcError as error:
    print(error.code().name)
for end in (lambda: endless.cancel(), channel.close):
    endless = many(Field(name="endless"))
    try:
        for each in endless:
            if each.number == 2:
                threading.Timer(0.05, end).start()
    except grpc.RpcError as error:
        print(error.code().name)
try:
    one(Field())
except ValueError as error:
    print(error)
"""
    recorded, _ = roundtrip(HEAD + source, between=shop_server.stop)
    assert recorded.stdout.startswith("True\nUNKNOWN\nCANCELLED\nCANCELLED\nCannot invoke RPC")


def test_a_maps_keys_come_in_one_order(roundtrip):
    source = """
        from google.protobuf.struct_pb2 import Struct
        from google.rpc.error_details_pb2 import ErrorInfo
        keys = dict.fromkeys("jihgfedcba", "")
        (struct := Struct()).update(keys)
        print("".join(struct.fields), "".join(key for key, _ in ErrorInfo(metadata=keys).metadata.items()))
    """
    assert roundtrip(source)[0].stdout == "abcdefghij abcdefghij\n"


def test_a_fork_sets_a_reply_or_makes_the_call_with_its_whole_deadline(project, shop_server):
    source = """
async def main():
    one = stubs(grpc.aio.insecure_channel(os.environ["SHOP_HOST"]))[0]
    print((await one(Field(name="kettle"), timeout=30)).name)
asyncio.run(main())
"""
    recorded = project.record(HEAD + source)
    assert recorded.stdout.startswith("kettle "), recorded.stderr
    assert project.replay("--set", '1={"name": "toaster"}').stdout == "toaster\n"
    misfit = project.replay("--set", '1={"nmae": "toaster"}')
    assert misfit.code != 0 and "no field 'nmae'" in misfit.stderr

    unvouched = project.replay("--live", "all")
    assert unvouched.code == 125 and "only the tape names" in unvouched.stderr and len(shop_server.heard) == 1
    before = time.time()
    live = project.replay("--live", "http:127.0.0.1", env=project.live_env)
    assert shop_server.deadline > before + 30
    assert live.stdout.startswith("kettle ") and live.stdout != recorded.stdout, live.stderr


def test_otlp_is_telemetry(project):
    import grpc
    from support.grpc_servers import GrpcServer

    source = """
        import os
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        for processor in (export.SimpleSpanProcessor, export.BatchSpanProcessor):
            provider.add_span_processor(processor(OTLPSpanExporter(os.environ["COLLECTOR_HOST"], insecure=True)))
        with provider.get_tracer("shop").start_as_current_span("first name") as span:
            print(span.get_span_context().trace_id, os.listdir("."))
    """
    sent = []
    export = grpc.unary_unary_rpc_method_handler(lambda request, _: sent.append(request) or b"")
    collector = GrpcServer("opentelemetry.proto.collector.trace.v1.TraceService", {"Export": export})
    project.live_env |= {"COLLECTOR_HOST": collector.address, "OTEL_SDK_DISABLED": "false"}
    try:
        recorded = project.record(source)
        assert len(sent) == 2 and not project.uncaptured(), recorded.stderr
        assert "http" not in [step["kind"] for step in project.show()["steps"]]
        project.write("agent.py", source.replace("first name", "another name"))
        replayed = project.replay()
        assert replayed.report["verdict"] == "reproduced" and "Failed" not in replayed.stderr, replayed.stderr
        assert project.replay("--live", "all", env=project.live_env).report["verdict"] == "forked"
        assert len(sent) == 2
    finally:
        collector.stop()
