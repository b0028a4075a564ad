"""Reads from a shared library, ELF or Mach-O, whether it is able to connect, start a program or write a file."""

import mmap
import re
import struct
from collections.abc import Iterator

# Functions of C and C++, and the mark of Go, which calls the kernel itself. Mach-O adds `_`, and perhaps `$VARIANT`.
_ACTS = re.compile(
    rb"_*(connectx?|send(to|m?msg)?|system|popen|v?fork|exec[lv]p?e?|posix_spawnp?|syscall|dlopen|creat(64)?"
    rb"|(f|fre|shm_)?open(at)?(64)?(_2)?|mkstemp(64)?|p?writev?(64)?|f?truncate(64)?|remove|rmdir|crosscall2"
    rb"|(unlink|rename|mkdir|link|symlink)(at)?|Z.*basic_(o?fstream|filebuf).*)(\$.*)?"
).fullmatch
_RUNTIME = re.compile(
    rb"(.*/)?(ld-.*|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+|c\+\+(abi)?|System|python3|c\.musl-\w+)\..*|Python)"
).fullmatch
_DYNAMIC, _SYMBOLS, _NEEDED = 6, 11, 1  # of ELF
_SYMTAB, _LOADS = 2, (0xC, 0x20, 0x80000018, 0x8000001F, 0x80000023)  # of Mach-O
Import = tuple[bytes, bool]  # a name, and whether it is a library's


def why_it_may_act(path: str) -> str | None:
    """None if it can only compute. Another library that it links to is taken to do anything."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            found = list(_of_elf(data) if data[:6] == b"\x7fELF\x02\x01" else _of_mach_o(data, 0))
    except (OSError, ValueError, IndexError, struct.error):
        found = []
    for name, is_a_library in found:
        if not _RUNTIME(name) if is_a_library else _ACTS(name):
            return f"it {'links to' if is_a_library else 'calls'} {name.decode(errors='replace')}"
    return None if found else "its symbols cannot be read"


def _text(data: mmap.mmap, start: int) -> bytes:
    return (text := data[start : start + 4096])[: text.index(b"\0")]


def _of_elf(data: mmap.mmap) -> Iterator[Import]:
    table, size, count = struct.unpack_from("<Q10xHH", data, 40)
    sections = [struct.unpack_from("<4xI16xQQI", data, table + n * size) for n in range(count)]
    for kind, start, length, strings in sections:
        if kind in (_SYMBOLS, _DYNAMIC):
            entries = struct.iter_unpack("<I20x" if kind == _SYMBOLS else "<qQ", data[start : start + length])
            names = (entry[-1] for entry in entries if kind == _SYMBOLS or entry[0] == _NEEDED)
            yield from ((_text(data, sections[strings][1] + name), kind == _DYNAMIC) for name in names)


def _of_mach_o(data: mmap.mmap, base: int) -> Iterator[Import]:
    if base == 0 and data[:4] == b"\xca\xfe\xba\xbe":  # one for each architecture
        for n in range(int.from_bytes(data[4:8])):
            yield from _of_mach_o(data, struct.unpack_from(">I", data, 16 + 20 * n)[0] or 1)
    elif data[base : base + 4] == b"\xcf\xfa\xed\xfe":
        at = base + 32
        for _ in range(struct.unpack_from("<I", data, base + 16)[0]):
            command, size, start, count, strings = struct.unpack("<5I", data[at : at + 20].ljust(20, b"\0"))
            if command in _LOADS:
                yield _text(data, at + start), True
            elif command == _SYMTAB:
                symbols = struct.iter_unpack("<IB11x", data[base + start : base + start + 16 * count])
                yield from ((_text(data, base + strings + name), False) for name, kind in symbols if kind & 1)
            at += size or len(data)
