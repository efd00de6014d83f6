"""What the tests' Dags must hand on."""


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
