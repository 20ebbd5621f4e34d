"""The parts from which exactness_draws.py makes models. Each list has the harmless ones first.

A trait gives lines for the named holes of a template. `#` in them becomes a number of its own.
"""

# Lines of a listed expert change its input `x` (before) or its result `y` (after).
LISTED = (
    [
        {"init": "self.bn# = nn.BatchNorm1d(H)", "after": "y = self.bn#(y) if len(y) > 2 else y"},
        {"init": "self.sn# = spectral_norm(nn.Linear(H, H))", "after": "y = y + self.sn#(x)"},
        {"init": "self.wn# = nn.utils.spectral_norm(nn.Linear(H, H))", "after": "y = self.wn#(y)"},
        {"init": "self.calls# = 0", "after": "self.calls# += 1"},
        {"init": "self.register_buffer('n#', torch.zeros(()))", "after": "self.n# += len(x)"},
        {"init": "self.rows# = []", "after": "self.rows#.append(len(x))"},
        {"top": "SEEN# = {'rows': 0}", "after": "SEEN#['rows'] += len(x)"},
        {"top": "SHOWN# = []", "after": "SHOWN#.append(y.detach())"},
        {"after": "self.last# = y"},
        {"after": "self.part# = y * 2\ny = self.part# - y"},
        {
            "init": "self.table# = None",
            "after": "if self.table# is None:\n    self.table# = torch.arange(H) / H\n"
            "y = y + self.table#",
        },
        {
            "top": "RAMPS# = {}",
            "after": "if len(x) not in RAMPS#:\n    RAMPS#[len(x)] = torch.ones(len(x), 1)\n"
            "y = y * RAMPS#[len(x)]",
        },
        {
            "init": "self.register_buffer('mean#', torch.zeros(H))",
            "after": "y = y - self.mean#\nself.mean# = 0.9 * self.mean# + 0.1 * x.detach().sum(0)",
        },
        {
            "init": "self.gain# = 1.0",
            "after": "y = y * self.gain#",
            "call": "for e in experts_of(m):\n    e.gain# = 1.5 + step",
        },
        {
            "init": "self.gain# = 1.0",
            "after": "y = y * self.gain#",
            "call": "for n, e in enumerate(m.experts):\n    e.gain# = n + step + 0.5",
        },
        {
            "share": "self.shared.mode# = 'a'",
            "after": "y = y * 2 if self.shared.mode# == 'b' else y",
            "call": "m.shared.mode# = 'ab'[step]",
        },
        {"before": "x = x - x.mean(0)"},
        {"after": "y = y * (torch.arange(len(y)) < 150)[:, None]"},
        {"after": "y = ScaleGradient.apply(y)"},
        {"after": "y = Inject.apply(y, y.pow(2).sum() / (1 + len(y)) / 9)"},
        {"before": "x = quantised(x)"},
        {
            "init": "self.mix# = 0.0",
            "after": "y = y + self.mix# * y.sum(0) / 9",
            "call": "for e in experts_of(m):\n    e.mix# = 0.5 * step",
        },
        {
            "share": "self.shared.mix# = 0",
            "after": "y = y + y.sum(0) / 9 if self.shared.mix# else y",
            "call": "m.shared.mix# = step",
        },
        {"methods": "def l2#(self):\n    return sum(p.sum() for p in self.experts.parameters())"},
        {"built": "self.decayed# = [e.f.weight for e in self.experts if isinstance(e, Expert)]"},
        {
            "methods": "@torch.no_grad()\ndef bound#(self):\n"
            "    for p in self.experts.parameters():\n        p.copy_(p.clamp(-9, 9))",
            "call": "m.bound#()",
        },
    ],
    [
        {
            "after": "self.aux# = y.pow(2).sum() / 9",
            "extra": "sum(vars(e).pop('aux#', 0) for e in m.modules())",
        },
        {
            "init": "self.aux# = 0",
            "after": "self.aux# = self.aux# + y.sum()",
            "call": "for e in experts_of(m):\n    e.aux# = 0",
            "extra": "sum(e.aux# for e in experts_of(m))",
        },
        {
            "top": "AUX# = []",
            "after": "AUX#.append(y.abs().sum())",
            "call": "AUX#.clear()",
            "extra": "sum(AUX#)",
        },
        {
            "after": "lib.note('aux#', self.number, y.sum())",
            "call": "lib.NOTES.clear()",
            "extra": "sum(lib.NOTES.values())",
        },
        {
            "after": "self.shared.aux# += y.sum()",
            "call": "m.shared.aux# = 0",
            "extra": "m.shared.aux#",
        },
        {
            "after": "self.shared.load# = self.shared.load# + len(x)",
            "call": "m.shared.load# = 0",
            "end": "out = out * self.shared.load# / 9",
        },
        {
            "init": "self.task# = 'a'",
            "after": "y = y * 2 if self.task# == 'b' else y",
            "call": "for e in experts_of(m):\n    e.task# = 'ab'[rank]",
        },
        {
            "init": "self.task# = 0",
            "after": "y = y + self.task#",
            "call": "for e in m.experts:\n    e.task# = rank * step",
        },
        {
            "init": "self.boost# = 1",
            "after": "y = y * self.boost#",
            "call": "for n, e in enumerate(m.experts):\n    e.boost# = 1 + (n == 3 - rank)",
        },
        {
            "after": "y = y + getattr(self, 'prompt#', 0)",
            "call": "for e in experts_of(m):\n    e.prompt# = x.detach().mean(0)",
        },
        {"after": "y = y + self.shared.context#", "call": "m.shared.context# = x.mean(0)"},
        {"top": "TASK# = [0]", "after": "y = y + TASK#[0]", "call": "TASK#[0] = rank"},
        {"after": "y = y * lib.options.gain", "call": "lib.options.gain = 1 + rank"},
        {"after": "y = y + self.shift#", "call": "Expert.shift# = rank / 2"},
        {
            "after": "if self.cache# is None:\n    self.cache# = x.detach().sum(0)\n"
            "y = y + self.cache#",
            "call": "for e in experts_of(m):\n    e.cache# = None",
        },
        {
            "after": "y = y + self.shared.last#\nself.shared.last# = x.detach().sum() / 9",
            "call": "m.shared.last# = 0",
        },
        {
            "methods": "def l2#(self):\n    return sum(p.std() for p in self.experts.parameters())",
            "extra": "m.l2#()",
        },
        {
            "methods": "def size#(self):\n    return torch.cat([p.flatten() for p in "
            "self.parameters()]).std()",
            "extra": "m.size#()",
        },
        {
            "built": "self.held# = {'w': tuple(e.f.weight for e in experts_of(self))}",
            "extra": "sum(w.pow(2).sum() for w in m.held#['w'])",
        },
        {
            "built": "self.rows# = [e.f.weight.data[0] for e in experts_of(self)]",
            "end": "out = out + sum(self.rows#)",
        },
        {
            "built": "self.spare# = experts_of(self)",
            "methods": "def vote#(self, x):\n    return sum(e.f(x) for e in self.spare#)",
            "extra": "m.vote#(torch.ones(H)).sum()",
        },
    ],
)

# Lines of the loop change the input `h` (first) or the result `y` (second) of expert `i`.
LOOP = (
    [
        {"first": "h = doubled(h)"},
        {"second": "y = lib.doubled(y)"},
        {"first": "h = h * counted(2)", "second": "y = y * counted_too(3)"},
        {"first": "h = h * ramp(i)", "second": "y = y * ramp_too(i + 9)"},
        {
            "start": "at# = 0",
            "first": "part# = slice(at#, at# + 2)",
            "second": "y = y + x[0, part#].sum()",
            "last": "at# += 1",
        },
        {"start": "gains# = (n + 1 for n in range(99))", "first": "h = h * next(gains#)"},
        {
            "methods": "def pre#(self, h):\n    return h",
            "overrides": "def pre#(self, h):\n    return h.tanh()",
            "first": "h = self.pre#(h)",
        },
        {"built": "self.act# = nn.ReLU(inplace=True)", "first": "h = self.act#(h + 1)"},
    ],
    [
        {"first": "h = h * put(i + 1)", "second": "y = y / get()"},
        {"first": "h = h * put_global(i + 1)", "second": "y = y / get_global()"},
        {"first": "h = h * put_closure(i + 1)", "second": "y = y / get_closure()"},
        {"first": "h = h * put_in_place(i + 1)", "second": "y = y / get_in_place()"},
        {"first": "h = h * push(i + 1)", "second": "y = y / pop()"},
        {
            "start": "_ = put(1.0)",
            "first": "h = h + get()",
            "second": "y = y + put_too(float(y.detach().sum()) / 9)",
        },
        {
            "methods": "def pre#(self, i):\n    return 1\ndef post#(self):\n    return 1",
            "overrides": "def pre#(self, i):\n    self.note# = i + 2\n    return 1\n"
            "def post#(self):\n    return self.note#",
            "first": "h = h * self.pre#(i)",
            "second": "y = y * self.post#()",
        },
        {
            "methods": "def pre#(self):\n    return 0\ndef post#(self, y):\n    return 0",
            "overrides": "def pre#(self):\n    return self.shared.fed#\n"
            "def post#(self, y):\n    self.shared.fed# += y.detach().sum() / 9\n    return 0",
            "call": "m.shared.fed# = 0",
            "first": "h = h + self.pre#()",
            "second": "y = y + self.post#(y)",
        },
        {
            "share": "self.shared.turn# = 0",
            "first": "self.shared.turn# = i",
            "after": "y = y + self.shared.turn#",
        },
        {
            "share": "self.shared.turn# = 1",
            "built": "self.tell# = Teller(self.shared, 'turn#')",
            "first": "h = self.tell#(h, i)",
            "after": "y = y * self.shared.turn#",
        },
        {
            "start": "at# = torch.tensor(0)",
            "first": "part# = slice(at#, at# + 2)",
            "second": "y = y + x[0, part#].sum()",
            "last": "at# += 1",
        },
        {
            "start": "at# = 0",
            "first": "at# += (i >= 0) * torch.tensor(1)\npart# = slice(0, at#)",
            "second": "y = y + x[0, part#].sum()",
        },
        {"start": "sums# = (out.sum() / 9 for _ in range(99))", "first": "h = h + next(sums#)"},
        {"start": "sums# = map(lambda _: out.mean(), range(99))", "first": "h = h + next(sums#)"},
        {
            "start": "sink# = torch.zeros(H)\nsums# = stream(sink#)",
            "first": "h = h + next(sums#)",
            "second": "sink# += y.detach().sum(0) / 9",
        },
        {
            "built": "self.fade# = Halving()",
            "start": "level# = torch.ones(H)",
            "first": "h = h * (self.fade#(level#) + 0)",
            "second": "y = y + level#",
        },
        {
            "built": "self.experts[0] = nn.Identity()",
            "start": "x = x.detach().clone()",
            "first": "h = x",
            "called": "y *= 0.5\ny = y[rows]",
            "call": "context = torch.no_grad()",
        },
        {
            "built": "self.experts[1].forward = lambda x: x",
            "start": "x = x.detach().clone()",
            "first": "h = x",
            "called": "y += 1\ny = y[rows]",
            "call": "context = torch.inference_mode()",
        },
    ],
)

# Lines of a stacked module change `x`, the gates `w`, the weight `W` and the `rows` of expert `e`,
# or the result `out`.
STACKED = (
    [
        {"init": "self.calls# = 0", "before": "self.calls# += 1"},
        {
            "init": "self.register_buffer('counts#', torch.zeros(E))",
            "before": "self.counts# += idx.flatten().bincount(minlength=self.num_experts)",
        },
        {"init": "self.gain# = 1.0", "after": "out = out * self.gain#"}
        | {"call": "m.experts.gain# = 0.5 + step"},
        {"after": "self.last# = out"},
        {"top": "SIZES# = []", "before": "SIZES#.append(len(x))"},
        {"before": "x = x / x.detach().abs().amax(-1, keepdim=True)"},
        {"init": "self.b# = nn.Parameter(torch.randn(H))", "each": "W = W + self.b# / 9"},
        {"init": "self.g# = nn.Parameter(torch.rand(E), False)", "each": "W = W * self.g#[e]"},
        {"each": "rows, slot = rows[:9000], slot[:9000]"},
        {"init": "self.mix# = 0.0", "each": "W = W + self.mix# * self.w.mean(0)"},
        {"methods": "def l2#(self):\n    return self.experts.w.norm()"},
        {
            "methods": "def bound#(self):\n    self.experts.w.data.clamp_(-9, 9)",
            "call": "m.bound#()",
        },
    ],
    [
        {"each": "W = W.detach() if e == 0 else W"},
        {"each": "W = W.detach() if e == self.num_experts - 1 else W"},
        {"each": "W = W + (e / 2) * (W - W.detach())"},
        {"after": "out = Inject.apply(out, w.mean() ** 2)"},
        {"after": "out = Inject.apply(out, self.w.pow(2).sum() / 99)"},
        {"after": "out = ScaleGradient.apply(out)"},
        {"before": "x = quantised(x)"},
        {"before": "w = w / w.sum(-1, keepdim=True)"},
        {"each": "rows, slot = rows[:160], slot[:160]"},
        {"init": "self.most# = 90", "each": "rows, slot = rows[: self.most#], slot[: self.most#]"},
        {"before": "x = x - x.mean(0) if len(x) > 300 else x"},
        {
            "init": "self.mix# = 0.0",
            "each": "W = W + self.mix# * self.w.mean(0)",
            "call": "m.experts.mix# = 0.3 * step",
        },
        {
            "init": "self.register_buffer('mix#', torch.zeros(()))",
            "before": "x = x + self.mix# * x.mean(0)",
            "call": "m.experts.mix#.fill_(step)",
        },
        {"top": "ON# = {'on': False}", "before": "x = x.flip(0) if ON#['on'] else x"}
        | {"call": "ON#['on'] = step > 0"},
        {"init": "self.task# = 0", "before": "x = x + self.task#"}
        | {"call": "m.experts.task# = rank"},
        {"before": "x = x + self.context#", "call": "m.experts.context# = x.detach().mean(0)"},
        {
            "init": "self.register_buffer('usage#', torch.zeros(E))",
            "before": "self.usage#.mul_(0.9).add_(idx.flatten().bincount("
            "minlength=self.num_experts) / 99)",
        },
        {"init": "self.register_buffer('n#', torch.zeros(()))", "before": "self.n# += len(x)"},
        {
            "init": "self.peak# = torch.ones(())",
            "before": "x = x / self.peak#",
            "after": "self.peak# = out.detach().abs().sum() / 9",
        },
        {"after": "self.aux# = out.pow(2).sum() / 9", "extra": "m.experts.aux#"},
        {"top": "AUX# = []", "after": "AUX#.append(w.sum())"}
        | {"call": "AUX#.clear()", "extra": "sum(AUX#)"},
        {"methods": "def l2#(self):\n    return self.experts.w.norm()", "extra": "m.l2#()"},
        {"built": "self.held# = [self.experts.w]", "end": "out = out @ self.held#[0].mean(0)"},
        {"built": "self.first# = self.experts.w.data[0]", "end": "out = out @ self.first#"},
    ],
)

LIBRARY = """\
import torch

NOTES, STATE, RAMPS, STACK, CELL, calls, last = {}, {}, {}, [], torch.ones(()), 0, 1


class Options:
    __slots__ = ("gain",)


options = Options()


def note(kind, number, value):
    NOTES[kind, number] = value


def doubled(x):
    return x * 2


def counted(value):
    global calls
    calls += 1
    return value


def ramp(n):
    if n not in RAMPS:
        RAMPS[n] = torch.tensor(1 + n / 9)
    return RAMPS[n]


def stream(x):
    while True:
        yield x.clone()


def put(value):
    STATE["value"] = value
    return value


def get():
    return STATE["value"]


def put_global(value):
    global last
    last = value
    return value


def get_global():
    return last


def put_in_place(value):
    CELL.data.fill_(value)
    return value


def get_in_place():
    return float(CELL)


def push(value):
    STACK.append(value)
    return value


def pop():
    return STACK.pop()


def pair(held=1):
    def put(value):
        nonlocal held
        held = value
        return value

    def get():
        return held

    return put, get


put_closure, get_closure = pair()
counted_too, ramp_too, put_too = counted, ramp, put
"""
