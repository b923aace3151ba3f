"""One of two processes that save one model, all with the same script and the same paths."""

import importlib.util
import os
import pathlib
import sys

import keras
import pytest

import tf_dtensor_rewrite as dr

dr.initialize()

from tests.keras.twins import LOSS, MEGATRON, X, Y, assert_close, mlp, seeded  # noqa: E402

FOLDER, MESH = pathlib.Path(sys.argv[1]), dr.Mesh({"model": 2})
PROCESS = MESH.local[0]
HAS_KERAS_HUB = importlib.util.find_spec("keras_hub") is not None


def compiled(model):
    model.compile(keras.optimizers.Adam(0.1), LOSS)
    return model


def sharded(build=mlp):
    return compiled(dr.keras.distribute(seeded(build), MESH, MEGATRON))


def fit(model, **options):
    return model.fit(X, Y, batch_size=11, shuffle=False, verbose=0, **options).history["loss"]


def names(folder):
    return sorted(os.listdir(folder))


def every_format_opens_right_after_it_is_saved(model, folder):
    want = model.get_weights()
    saves = {
        "a.keras": model.save,
        "b.keras": lambda path: keras.saving.save_model(model, str(path)),
        "legacy/c.h5": lambda path: model.save(str(path), include_optimizer=False),
        "unzipped": lambda path: model.save(path, zipped=False),
    }
    for name, save in saves.items():
        save(folder / name)
        assert_close(keras.saving.load_model(folder / name, compile=False).get_weights(), want, 0)
    for name, size in ("d.weights.h5", None), ("e.weights.json", 3e-7):
        model.save_weights(folder / name, max_shard_size=size)
        (loaded := mlp()).load_weights(folder / name)
        assert_close(loaded.get_weights(), want, 0)
    model.export(folder / "served", verbose=False)
    assert (folder / "served" / "saved_model.pb").exists()
    assert not [name for name in names(folder) if name.startswith(".")]


def paths_of_their_own_each_get_a_file(model, folder):
    """As on hosts without a shared disk, even the same text may name another file in each."""
    (own := folder / str(PROCESS)).mkdir()
    os.chdir(own)
    for path in "same.weights.h5", folder / f"{PROCESS}.weights.h5":
        model.save_weights(path)
        (loaded := mlp()).load_weights(path)
        assert_close(loaded.get_weights(), model.get_weights(), 0)


def a_failed_write_raises_in_all_and_keeps_the_old_file(model, folder):
    model.save(path := folder / "model.keras")
    before, layer, writers = path.read_bytes(), model.get_layer("down"), []

    def fill_the_disk(store):
        writers.append(PROCESS)
        raise OSError("No space left on device")

    layer.save_own_variables = fill_the_disk  # The layer before it has been gathered by then.
    with pytest.raises(OSError, match="No space left"):
        model.save(path)
    del layer.save_own_variables
    assert writers == ([] if PROCESS else [0])
    assert path.read_bytes() == before
    assert names(folder) == ["model.keras"]
    with pytest.raises(FileNotFoundError, match=r"missing/model\.keras"):
        model.save(folder / "missing" / "model.keras")


def callbacks_save_and_resume(_, folder):
    def without_dropout():
        model = mlp()
        model.layers[2].rate = 0.0
        return model

    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def callbacks():
        return [
            keras.callbacks.ModelCheckpoint(folder / "epochs" / "{epoch}.keras"),
            keras.callbacks.BackupAndRestore(folder / "backup", double_checkpoint=True),
        ]

    plain = compiled(seeded(without_dropout))
    want = fit(plain, epochs=4)
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(sharded(without_dropout), epochs=4, callbacks=[*callbacks(), stop])
    assert len(names(folder / "backup")) == 4
    assert_close(fit(sharded(without_dropout), epochs=4, callbacks=callbacks()), want[2:])
    assert names(folder) == ["epochs"]
    assert names(folder / "epochs") == [f"{epoch}.keras" for epoch in (1, 2, 3, 4)]
    last = keras.saving.load_model(folder / "epochs" / "4.keras")
    assert_close(last.get_weights(), plain.get_weights())


def a_layer_is_traced_for_its_shape_without_its_weights(_, folder):
    class Scale(keras.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape[1:], name="kernel")

        def call(self, x):
            return x * self.kernel

    with dr.keras.scope(MESH, {"kernel": ["model"]}):
        assert Scale()(keras.Input((6,))).shape == (None, 6)


def presets_and_lora_weights_open_right_after_they_are_saved(_, folder):
    import keras_hub

    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 4, "intermediate_dim": 4}
    backbone = keras_hub.models.GPT2Backbone(vocabulary_size=8, max_sequence_length=4, **sizes)
    dr.keras.distribute(backbone, MESH, {"embeddings": ["model", None]})
    backbone.save_to_preset(str(folder / "preset"))
    loaded = keras_hub.models.Backbone.from_preset(str(folder / "preset"))
    backbone.enable_lora(2)
    backbone.save_lora_weights(str(folder / "tuned.lora.h5"))
    loaded.load_lora_weights(str(folder / "tuned.lora.h5"))
    assert_close(loaded.get_weights(), backbone.get_weights(), 0)


trained = sharded()
fit(trained)
for check in (
    every_format_opens_right_after_it_is_saved,
    a_failed_write_raises_in_all_and_keeps_the_old_file,
    callbacks_save_and_resume,
    a_layer_is_traced_for_its_shape_without_its_weights,
    paths_of_their_own_each_get_a_file,
    *([presets_and_lora_weights_open_right_after_they_are_saved] if HAS_KERAS_HUB else []),
):
    (FOLDER / check.__name__).mkdir(exist_ok=True)
    check(trained, FOLDER / check.__name__)
