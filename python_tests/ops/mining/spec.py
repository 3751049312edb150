import torch

from python_tests.ops.specs import Spec, call


def example(size):
    return call(torch.randn(size.batch, size.rows), torch.rand(size.batch, size.rows) < 0.1)


def random(case):
    shape = case.size(4), case.size()
    return call(case.spoil(torch.randn(shape)), torch.rand(shape) < case.random() ** 3, case.choice([3, 0.7, 40]))


def oracle(loss, positive):
    mined = torch.zeros_like(positive)
    for image, (values, flags) in enumerate(zip(loss.tolist(), positive.tolist(), strict=True)):
        hardest_first = sorted((-value, prior) for prior, value in enumerate(values) if not flags[prior])
        for _, prior in hardest_first[: 3 * max(sum(flags), 1)]:
            mined[image, prior] = True
    return mined


SPECS = {"mine_hard_negatives": Spec(example, random, oracle, exact=True, bad_values=[("ratio", -1, ValueError)])}
