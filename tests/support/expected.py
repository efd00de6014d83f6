"""What the tests' Dags must hand on."""

import zlib


def order(name):
    return f"Order(name={name!r}, lines=[Line(day=datetime.date(2026, 1, 31))])"


TYPED = [order("one"), f"[{order('many')}]", "7", f"[{order('0')}, {order('1')}]", f"[{order('x')}]"]
BRANCHES_RUN = [
    "a",
    "c",
    "computed.left left",
    "computed.right right",
    "left",
    "listed.left left",
    "listed.right right",
]
MARKUP = "<img src=x onerror=document.title=1>"
REMOVED = [
    [2, "MySQL", "Decimal('10.50')", "2026-01-31T23:30:00+05:30", True, "<Risk.HIGH: 'high'>"],
    [4, "Größe", "Decimal('0.10')", "2026-01-31T23:30:00+05:30", True, "<Risk.HIGH: 'high'>"],
]
REPORT = f"""# Orders in January

The **west** fell by 64%, and the north held steady.

{MARKUP} ![A pixel](http://127.0.0.1:9/pixel.png) [A link](javascript:alert(1))
"""


def picture():
    """Return a bar chart of 240 by 90 pixels, as a PNG file."""

    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    def pixel(x, y):
        return b"\x1a\x63\xc9" if x % 60 > 10 and y > (10, 20, 15, 62)[x // 60] else b"\xff\xff\xff"

    lines = b"".join(b"\0" + b"".join(pixel(x, y) for x in range(240)) for y in range(90))
    header = chunk(b"IHDR", (240).to_bytes(4) + (90).to_bytes(4) + b"\x08\x02\0\0\0")
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
