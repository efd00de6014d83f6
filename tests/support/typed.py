"""What the Dag `typed` must hand on."""


def order(name):
    return f"Order(name={name!r}, lines=[Line(day=datetime.date(2026, 1, 31))])"


TYPED = [order("one"), f"[{order('many')}]", "7", f"[{order('0')}, {order('1')}]", f"[{order('x')}]"]
