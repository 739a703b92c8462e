"""The order as docs/order.md states it, one sample at a time. It shares no code with the library."""

import hashlib
import itertools

M32, M64 = 2**32 - 1, 2**64 - 1


def key(*words):
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, words)).encode(), digest_size=8).digest(), "little")


def shuffled(items, key):
    def splitmix(i):
        x = (i * 0x9E3779B97F4A7C15 + key) & M64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & M64
        x = (x ^ x >> 27) * 0x94D049BB133111EB & M64
        return x ^ x >> 31

    return [items[i] for i in sorted(range(len(items)), key=splitmix)]


def permute(x, size, key):
    lows = 2 ** max(4, size.bit_length() // 2)
    highs = max(16, -(-size // lows))

    def draw(half, round, below):
        h = ((half ^ (key & M32) + round * (key >> 32)) & M32) * 0x21F0AAAD & M32
        return ((h ^ h >> 15) * 0x735A2D97 & M32) * below >> 32

    while True:
        high, low = divmod(x, lows)
        for round in range(0, 8, 2):
            high = (high + draw(low, round, highs)) % highs
            low = (low + draw(high, round + 1, lows)) % lows
        if (x := high * lows + low) < size:
            return x


def windows(pieces, limit):
    def fewest(rest):
        count, room = 0, 0
        for piece in rest:
            count, room = (count, room) if len(piece) <= room else (count + 1, limit)
            room -= len(piece)
        return count

    while pieces:
        sizes = list(itertools.accumulate(map(len, pieces), initial=0))
        left = fewest(pieces)
        allowed = [n for n in range(1, len(sizes)) if sizes[n] <= limit and fewest(pieces[n:]) < left]
        cut = min(allowed, key=lambda n: (abs(sizes[n] - sizes[-1] // left), -n))
        yield [sample for piece in pieces[:cut] for sample in piece]
        pieces = pieces[cut:]


def epoch_order(counts, shuffle, seed, epoch, lanes, window):
    numbers = itertools.count()
    shards = []  # each a list of (sample, shard, piece)
    for shard, count in enumerate(filter(None, counts)):
        pieces = -(-count // window)
        sizes = [count // pieces + (piece < count % pieces) for piece in range(pieces)]
        shards.append([(next(numbers), shard, piece) for piece, size in enumerate(sizes) for _ in range(size)])
    if shuffle:
        shards = shuffled(shards, key("shards", seed) if shuffle == "local" else key("shards", seed, epoch))
    run, total, order = itertools.chain(*shards), sum(counts), []
    for lane in range(lanes):
        own = itertools.islice(run, max(0, -(-(total - lane) // lanes)))
        parts = [list(part) for _, part in itertools.groupby(own, lambda row: row[1])]
        if shuffle == "local":
            parts = shuffled(parts, key("lane", seed, epoch, lane))
        pieces = [[row[0] for row in piece] for part in parts for _, piece in itertools.groupby(part, lambda r: r[2])]
        order.append([])
        for number, held in enumerate(windows(pieces, window)):
            mix = key("window", seed, epoch, lane, number)
            order[-1] += [held[permute(i, len(held), mix) if shuffle else i] for i in range(len(held))]
    return [order[p % lanes][p // lanes] for p in range(total)]


def batches(order, lanes, batch_size, world_size, drop_last=False, pad_last=False):
    """For each rank, its batches, with -1 for padding."""
    stride, total = batch_size * world_size, len(order)
    steps = [list(range(start, min(start + stride, total))) for start in range(0, total, stride)]
    if drop_last and len(steps[-1]) < stride:
        steps.pop()
    while not (drop_last or pad_last) and len(steps[-1]) < world_size:
        steps[-1].insert(0, steps[-2].pop())
    dealt = [[] for _ in range(world_size)]
    for step in steps:
        queue = iter(sorted(step, key=lambda p: (p % lanes % world_size, p % lanes, p)))
        for rank in range(world_size):
            own = [order[next(queue)] for p in step if p % world_size == rank]
            dealt[rank].append(own + [-1] * (batch_size - len(own)) * pad_last)
    return dealt
