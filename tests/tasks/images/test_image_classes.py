"""Subfolders are matched to a model's scores by name."""

import numpy as np
import pytest

from onnxgrad import DataError, Images, Notice

from .image_support import classifier, publish, recorded, trainer_of, write_photos

NAMES = ["tea", "water", "caf\u00e9"]
SHAPE = "N, 3, 8, 8"


def check_labels(trainer, images, labels):
    z = trainer.predict(images)["y"]
    expected = np.mean(np.logaddexp.reduce(z, 1) - z[range(len(z)), np.repeat(labels, 2)])
    assert trainer.evaluate(images)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("source", ["config", "metadata", "option"])
def test_a_folder_may_lack_classes_and_spell_them_otherwise(tmp_path, source):
    table = dict(enumerate(NAMES))
    model = classifier(SHAPE, 3, **({"names": str(table)} if source == "metadata" else {}))
    path = publish(
        tmp_path / "hub", model, config={"id2label": table} if source == "config" else {}
    )
    folder = write_photos(tmp_path / "photos", ["Tea", "cafe\u0301"])
    trainer, images = (
        trainer_of(path),
        Images(folder, classes=NAMES if source == "option" else None),
    )
    check_labels(trainer, images, [0, 2])
    trainer.fit(images, 1, validation=write_photos(tmp_path / "some", ["water"]))
    trainer.save(tmp_path / "tuned.onnx")
    assert recorded(tmp_path / "tuned.onnx", "classes") == NAMES
    check_labels(trainer_of(tmp_path / "tuned.onnx"), tmp_path / "some", [1])


def test_fewer_classes_than_scores_need_names_or_a_head(tmp_path):
    with pytest.raises(DataError, match=r"has 2 classes.*has 3.*--replace-head.*--classes"):
        trainer_of(classifier(SHAPE, 3)).fit(write_photos(tmp_path))


def test_other_classes_are_learnt_but_not_scored(tmp_path):
    folder, table = write_photos(tmp_path / "photos"), {0: "dog", 1: "fox"}
    trainer = trainer_of(publish(tmp_path / "hub", classifier(SHAPE), config={"id2label": table}))
    with pytest.raises(DataError, match=r"'cat', and .*config\.json has only 'dog', 'fox'"):
        trainer.evaluate(folder)
    with pytest.warns(Notice, match="become 'cat', 'dog'"):
        trainer.fit(folder, 1)
    check_labels(trainer, folder, [0, 1])
    with pytest.raises(DataError, match="--replace-head"):  # the saved file would keep these names
        trainer_of(classifier(SHAPE, names=str(table))).fit(folder)
