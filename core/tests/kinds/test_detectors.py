"""Verification and ``map`` on a detector's boxes."""

import numpy as np
import pytest
import torch

import etx
from etx.spec.metrics import Boxes
from etx_builtins.metrics.average_precision import mean_average_precision
from etx_builtins.models import box_pairing
from etx_builtins.models.detections import Detections

GROUP = Detections(0, (0, 1, 2), 1, 2, True)


def found(scores):
    corners = torch.arange(len(scores))[:, None] * 50.0 + torch.tensor([0, 0, 40, 40])
    return [corners, torch.tensor(scores), torch.arange(len(scores)) % 2]


def rows(outputs, order):
    return [output[order] for output in outputs]


@pytest.mark.parametrize(
    ("change", "exactly", "coarsely"),
    [
        (lambda side: side, 0, 0),
        (lambda side: rows(side, [0, 2, 1, 3, 4]), 0, 0),  # A tie.
        (lambda side: rows(side, [3, 1, 2, 0, 4]), 2, 0),
        (lambda side: rows(side, [1, 2, 3, 4]), 1, 1),
        (lambda side: rows(side, [0, 1, 2, 3]), 1, 0),  # A weak one.
        (lambda side: rows(side, [0, 0, 1, 2, 3, 4]), 1, 1),
        (lambda side: rows(side, []), 5, 4),
        (lambda side: [side[0] + 2, *side[1:]], 3, 0),
        (lambda side: [side[0] + 20, *side[1:]], 3, 4),
        (lambda side: [*side[:2], side[2] + 1], 3, 4),
        (lambda side: [side[0] * torch.nan, *side[1:]], 3, 4),
    ],
)
def test_which_differences_count(change, exactly, coarsely):
    wanted = found([0.9, 0.8, 0.8, 0.6, 0.1])
    assert [box_pairing.pair(GROUP, wanted, change(wanted), exact).wrong for exact in (True, False)] == [
        exactly,
        coarsely,
    ]


def test_scores_that_are_far_off_do_not_excuse_a_lost_box():
    wanted = found([0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.1])
    corners, scores, labels = rows(wanted, [0, 1, 2, 3, 4, 5, 6, 7, 9])
    assert box_pairing.pair(GROUP, wanted, [corners, scores - 0.2, labels], False).missed.tolist() == [8]


def test_a_selection_is_joined_along_any_axis_also_when_it_is_empty(portable, module_of):
    def forward(_, x):
        kept = x[x[:, 0] > 0]
        return torch.stack(kept.unbind(1), 1), torch.stack([kept, kept + 1]), torch.cat([kept @ kept.t(), kept], 1)

    model, x = module_of(forward), torch.randn(9, 4)
    _, program = portable(model, (x,))
    for other in x, x.abs(), -x.abs():
        torch.testing.assert_close(program(other), model(other))


def detector(module_of):
    def forward(_, x):
        scores, best = x[:, 4].topk(3)
        corners = x[best, :2]
        return {"boxes": torch.cat([corners, corners + x[best, 2:4]], 1), "scores": scores, "labels": best % 2}

    return module_of(forward)


CANDIDATES = torch.tensor([[0, 0, 9, 9, 0.9], [20, 0, 9, 9, 0.2], [40, 0, 9, 9, 0.7], [60, 0, 9, 9, 0.6]])


def test_a_program_whose_boxes_have_moved_fails(acme, module_of):
    acme("""
        @hook
        def transform_graph(name, program, context):
            import torch
            from etx.graph import Rule, make_pass
            def twice(match):
                return match.add(torch.ops.aten.add.Tensor, match["self"], match["other"], alpha=2)
            return make_pass(Rule(torch.ops.aten.add.Tensor, twice))(program, context)
    """)
    with pytest.raises(etx.VerificationError, match="boxes differs in 3 of 3 boxes") as raised:
        etx.export(detector(module_of), (CANDIDATES,), "acme/fp32")
    assert raised.value.pass_name == "acme/tidy"
    # Where all scores are equal, other boxes may be as right, and nothing shows it.
    with pytest.warns(etx.EtxWarning, match="none of its boxes could be compared"):
        tied = etx.export(detector(module_of), (CANDIDATES.index_fill(1, torch.tensor(4), 0.5),), "acme/fp32")
    assert tied.manifest["verification"]["status"] == "unverified"


def test_map_with_labels_and_without(portable, module_of):
    right = {"boxes": [[0, 0, 9, 9], [100, 0, 109, 9]], "labels": ["cat", "dog"]}
    model = etx.Model(detector(module_of), (CANDIDATES,), class_names=["cat", "dog"])
    for labels, expected in (right, 0.5), (None, 1):
        result, _ = portable(model, evaluation=[etx.Labelled((CANDIDATES,), labels)], metrics=["map"])
        figures = result.manifest["verification"]["metrics"]["map"]
        assert figures["float"] == figures["program"] == pytest.approx(expected)
    with pytest.raises(etx.UsageError, match="ends before it starts"):
        portable(
            model, evaluation=[etx.Labelled((CANDIDATES,), right | {"boxes": [[5, 5, 1, 1]] * 2})], metrics=["map"]
        )


def test_map_is_cocos_own():
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    chance, right, guessed = np.random.default_rng(0), [], []
    for count in (0, 3, 8, 20, 5):
        corners = chance.uniform(0, 50, (count, 2))
        own = np.hstack([corners, corners + chance.uniform(10, 30, (count, 2))])
        right.append(Boxes(own, chance.integers(3, size=count), np.ones(count), chance.random(count) < 0.2))
        near = np.vstack([own, own, [[0, 0, 9, 9]]]) + chance.normal(0, 1.5, (2 * count + 1, 4))
        guessed.append(Boxes(near, np.array([*right[-1].labels] * 2 + [1]), chance.random(len(near)), None))

    def listed(images):
        every = [
            (n, *row) for n, item in enumerate(images) for row in zip(item.boxes, item.labels, item.scores, strict=True)
        ]
        return [
            {
                "id": n + 1,
                "image_id": image,
                "bbox": [*box[:2], *box[2:] - box[:2]],
                "category_id": label,
                "score": score,
            }
            for n, (image, box, label, score) in enumerate(every)
        ]

    crowds = np.concatenate([image.is_crowd for image in right])
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(len(right))],
        "categories": [{"id": n} for n in range(3)],
        "annotations": [
            item | {"iscrowd": int(crowd), "area": 1} for item, crowd in zip(listed(right), crowds, strict=True)
        ],
    }
    truth.createIndex()
    measure = COCOeval(truth, truth.loadRes(listed(guessed)), "bbox")
    measure.evaluate(), measure.accumulate(), measure.summarize()
    assert 0.1 < mean_average_precision(guessed, right) == pytest.approx(measure.stats[0])
