"""The models are real Keras's, from keras_files/record.py. Keras itself is never imported."""

import io
import json
import re
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
from scipy.special import softmax

import seqkern as sk
from support import TESTS, assert_close, optional, run_code

h5py = optional("h5py")
from_keras = sk.convert.from_keras
each_suffix = pytest.mark.parametrize("suffix", ["h5", "keras"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("keras")
    for version in ("keras2", "keras3"):
        shutil.unpack_archive(TESTS / f"convert/keras_files/{version}.zip", root / version)
    return root


@pytest.fixture(params=["keras2", "keras3"])
def folder(folders, request):
    return folders / request.param


def expected_in(folder):
    with np.load(folder / "expected.npz") as file:
        return dict(file)


def check_every_layer(path, expected):
    models = from_keras(path)
    others = "x", "ids", "probabilities", "cudnn/gru", "cudnn/lstm"
    assert models.keys() == expected.keys() - others
    for name, model in models.items():
        result = model(expected["x"])
        rows = result if isinstance(model, sk.Dense) else result.y
        assert rows.dtype == np.float32
        rows = rows[:, 0] if name == "reverse" else rows
        assert_close(rows, expected[name], 2e-2 if name == "bfloat16" else None)


def edited(path, tmp_path, edit):
    """A copy of an .h5 file, with `edit(file, layers)` applied."""
    shutil.copy(path, copy := tmp_path / "edited.h5")
    with h5py.File(copy, "r+") as file:
        model = json.loads(file.attrs["model_config"])
        edit(file, {layer["config"]["name"]: layer for layer in model["config"]["layers"]})
        if "model_config" in file.attrs:
            file.attrs["model_config"] = json.dumps(model)
    return copy


@each_suffix
def test_every_layer_matches_keras(folder, suffix):
    check_every_layer(folder / f"every_layer.{suffix}", expected_in(folder))


@each_suffix
def test_a_classifier_by_the_errors_advice(folder, suffix):
    path, expected = str(folder / f"classifier.{suffix}"), expected_in(folder)
    with pytest.raises(ValueError, match="layer 'head': activation='softmax'") as caught:
        from_keras(path)
    advice = re.findall(r"pass (\w+=\[.*?\])", str(caught.value))
    assert [list(from_keras(path, **eval(f"dict({each})"))) for each in advice] == [
        ["encoder", "head"],
        ["encoder"],
    ]
    model = from_keras(path, layers=["words", "encoder", "head"], without_activation=["head"])
    batch = sk.unpad(expected["ids"], mask=expected["ids"] != 0)
    states = model["encoder"].with_embedding(model["words"]).final_state(*batch)
    assert_close(softmax(model["head"](np.hstack(states)), axis=1), expected["probabilities"])


def test_cudnn_layers_and_their_lists(folders):
    path, expected = folders / "keras2/cudnn.h5", expected_in(folders / "keras2")
    with h5py.File(path) as file:
        for name, model in from_keras(path).items():
            group = file[f"model_weights/{name}"]
            weights = [group[key][()] for key in group.attrs["weight_names"]]
            for each in (model, from_keras(weights)):
                assert_close(each(expected["x"]).y, expected[f"cudnn/{name}"])
    assert name == "lstm"


def test_the_contents_decide_the_format(folder, tmp_path):
    shutil.copy(folder / "every_layer.h5", tmp_path / "old.keras")
    shutil.unpack_archive(folder / "every_layer.keras", tmp_path / "unzipped", "zip")
    for name in ("old.keras", "unzipped"):
        check_every_layer(tmp_path / name, expected_in(folder))


def test_an_early_keras_2_file(folders, tmp_path):
    """It has bytes for text, a list for a Sequential's config, and no reset_after."""
    path = edited(folders / "keras2/every_layer.h5", tmp_path, lambda *_: None)
    with h5py.File(path, "r+") as file:
        layers = json.loads(file.attrs["model_config"])["config"]["layers"]
        (gru,) = (layer for layer in layers if layer["name"] == "old_gru")
        del gru["config"]["reset_after"], gru["config"]["time_major"]
        file.attrs["model_config"] = np.bytes_(
            json.dumps({"class_name": "Sequential", "config": [gru]})
        )
        file.attrs["keras_version"] = np.bytes_("2.0.8")
        names = file["model_weights/old_gru"].attrs
        names["weight_names"] = np.array(list(names["weight_names"]), "S")
    expected = expected_in(folders / "keras2")
    (model,) = from_keras(path, layers=["old_gru"]).values()
    assert_close(model(expected["x"]).y, expected["old_gru"])


def set_option(name, **options):
    return lambda _, layers: layers[name]["config"].update(options)


def claim_a_vast_array(file, _):
    group = file["model_weights/hard"]
    del group[key := group.attrs["weight_names"][0]]
    group.create_dataset(key, (2**20, 2**20), "f4", chunks=(64, 64))


def point_to_another_file(file, _):
    group = file["model_weights/z_gru"]
    weight = group[key := group.attrs["weight_names"][0]][()]
    with h5py.File(path := f"{file.filename}.other", "w") as other:
        other["weight"] = weight
    layout = h5py.VirtualLayout(weight.shape, weight.dtype)
    layout[:] = h5py.VirtualSource(path, "weight", weight.shape)
    del group[key]
    group.create_virtual_dataset(key, layout)


def keep_bytes_outside(file, _):
    group = file["model_weights/z_gru"]
    weight = group[key := group.attrs["weight_names"][0]][()]
    weight.tofile(path := f"{file.filename}.raw")
    del group[key]
    group.create_dataset(key, weight.shape, weight.dtype, external=[(path, 0, weight.nbytes)])


def nest_directions(_, layers):
    for _ in range(40):
        layers["both"]["config"] = {"name": "both", "layer": dict(layers["both"])}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file, _: file.attrs.__delitem__("model_config"), "pass recurrent_activation="),
        (lambda file, _: file.attrs.create("keras_version", "4.0.0"), "Keras 4.0.0"),
        (lambda file, _: file.__delitem__("model_weights/z_gru"), "'z_gru'.*lacks its weights"),
        (lambda _, layers: layers["z_gru"].update(class_name="SimpleRNN"), "SimpleRNN is not"),
        (lambda _, layers: layers["both"]["config"].pop("layer"), "damaged"),
        (set_option("z_gru", units=5), "weights show units=2"),
        (set_option("z_gru", zoneout=0.1), "'zoneout'"),
        (set_option("z_gru", activation={"class_name": "function", "config": "tanh"}), "function"),
        (set_option("hard", dtype="int8_from_float32"), "quantised"),
        (nest_directions, "inside another"),
        (claim_a_vast_array, "does not hold"),
        (point_to_another_file, "does not hold"),
        (keep_bytes_outside, "does not hold"),
    ],
)
def test_refused_files(folder, tmp_path, edit, message):
    with pytest.raises(ValueError, match=rf"edited\.h5: .*{message}"):
        from_keras(edited(folder / "every_layer.h5", tmp_path, edit))


@pytest.mark.parametrize(
    ("edit", "consent"),
    [
        (set_option("z_gru", stateful=True), {"stateful": False}),
        (set_option("both", merge_mode="sum"), {"merge_mode": "concat"}),
        (set_option("reverse", return_sequences=True), {"input_order": True}),
    ],
)
def test_layers_that_need_consent(folder, tmp_path, edit, consent):
    path, ((name, value),) = edited(folder / "every_layer.h5", tmp_path, edit), consent.items()
    with pytest.raises(ValueError, match=f"convert with {name}={value!r}"):
        from_keras(path)
    assert repr(from_keras(path, **consent)) == repr(from_keras(folder / "every_layer.h5"))


@each_suffix
def test_cut_and_foreign_files(folder, suffix, tmp_path):
    whole, path = (folder / f"classifier.{suffix}").read_bytes(), tmp_path / "model"
    zipfile.ZipFile(empty_zip := io.BytesIO(), "w").close()
    for data in (b"", b"text", empty_zip.getvalue(), whole[:100], whole[: len(whole) // 2]):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="cut short, damaged, or not a Keras model"):
            from_keras(path)


def test_bad_arguments(folder, tmp_path):
    path = folder / "classifier.keras"
    with pytest.raises(FileNotFoundError):
        from_keras(tmp_path / "absent.h5")
    with pytest.raises(ValueError, match="SavedModel"):
        from_keras(tmp_path)
    with pytest.raises(ValueError, match=r"no layer 'gru', only .*'encoder: Bidirectional'"):
        from_keras(path, layers=["gru"])
    with pytest.raises(TypeError, match="list of layer names"):
        from_keras(path, layers="encoder")
    with pytest.raises(TypeError, match="drop 'activation'"):
        from_keras(path, activation="relu")


def repacked(path, tmp_path, method, **members):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "m.keras", "w", method) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name) + members.get(name.partition(".")[0], b""))
    return tmp_path / "m.keras"


def test_a_file_may_unpack_only_so_far(folder, tmp_path):
    path = folder / "every_layer.keras"
    check_every_layer(repacked(path, tmp_path, zipfile.ZIP_DEFLATED), expected_in(folder))
    with pytest.raises(ValueError, match="unzip it"):
        from_keras(repacked(path, tmp_path, zipfile.ZIP_BZIP2))

    def compress_zeros(file, _):
        group = file["model_weights/hard"]
        del group[key := group.attrs["weight_names"][0]]
        group.create_dataset(key, data=np.zeros((10**7, 2), "f"), compression="gzip")

    def claim_empty_columns(file, _):
        group = file["model_weights/bfloat16"]
        del group[key := group.attrs["weight_names"][0]]
        group.create_dataset(key, (0, 10**9), "f")

    for make in (
        lambda: repacked(path, tmp_path, zipfile.ZIP_DEFLATED, config=b" " * 10**6),
        lambda: repacked(path, tmp_path, zipfile.ZIP_DEFLATED, model=bytes(3 * 10**7)),
        lambda: edited(folder / "every_layer.h5", tmp_path, compress_zeros),
        lambda: edited(folder / "every_layer.h5", tmp_path, claim_empty_columns),
    ):
        bomb = make()
        tracemalloc.start()
        with pytest.raises(ValueError, match=r"unpacks to more than [\d,]+ bytes"):
            from_keras(bomb)
        assert tracemalloc.get_traced_memory()[1] < 5e6
        tracemalloc.stop()


def test_a_file_of_weights_alone_by_the_errors_advice(folder, tmp_path):
    expected, paths = expected_in(folder), [tmp_path / "model.weights.h5", tmp_path / "old.h5"]
    zipfile.ZipFile(folder / "classifier.keras").extract(paths[0].name, tmp_path)
    with h5py.File(folder / "classifier.h5") as whole, h5py.File(paths[1], "w") as file:
        for name, group in whole["model_weights"].items():
            whole.copy(group, file, name)
        file.attrs.update(whole["model_weights"].attrs)
    for path in paths:
        with pytest.raises(ValueError, match=r"pass activation=\{'(head|dense)': \.\.\.\}") as e:
            from_keras(path)
        head = re.search(r"\{'(\w+)'", str(e.value))[1]
        with pytest.raises(ValueError, match="give it by layer"):
            from_keras(path, activation=None)
        with pytest.raises(ValueError, match="names 'typo'"):
            from_keras(path, activation={"typo": None})
        with pytest.raises(TypeError, match="'zoneout' is no option"):
            from_keras(path, zoneout=1)
        model = from_keras(path, activation={head: None})
        (encoder,) = model.keys() - {head}
        (table,) = from_keras(path, layers=["words" if head == "head" else "embedding"]).values()
        batch = sk.unpad(expected["ids"], mask=expected["ids"] != 0)
        states = model[encoder].with_embedding(table).final_state(*batch)
        assert_close(softmax(model[head](np.hstack(states)), axis=1), expected["probabilities"])


def test_scopes_that_tensorflow_1_renumbered(folders, tmp_path):
    def renumber(file, layers):
        layers["inner"]["config"]["layers"][-1]["config"]["name"] = "frozen_1"
        group = file["model_weights/inner"]
        for old, new in ("frozen", "frozen_1"), ("last", "frozen_1_1"), ("gru", "gru_1"):
            group.move(old, new)
            names = group.attrs["weight_names"]
            group.attrs["weight_names"] = [re.sub(f"^{old}/", f"{new}/", each) for each in names]

    models = from_keras(edited(folders / "keras2/every_layer.h5", tmp_path, renumber))
    expected = expected_in(folders / "keras2")
    assert_close(models["inner/frozen"](expected["x"]), expected["inner/frozen"])
    assert_close(models["inner/frozen_1"](expected["x"]), expected["inner/last"])


@pytest.mark.parametrize("counts_repeats", [False, True])
def test_a_shared_layer_in_a_keras_2_archive(tmp_path, counts_repeats):
    def entry(kind, name, **config):
        return {"module": "keras.layers", "class_name": kind, "config": {"name": name, **config}}

    shared, own = (entry("Dense", name, activation=None) for name in ("shared", "own"))
    again = entry("Functional", "b", layers=[shared | {"shared_object_id": 1}, own])
    model = entry("Functional", "top", layers=[entry("Functional", "a", layers=[shared]), again])
    (tmp_path / "config.json").write_text(json.dumps(model))
    (tmp_path / "metadata.json").write_text('{"keras_version": "2.13.0"}')
    with h5py.File(tmp_path / "model.weights.h5", "w") as file:
        file["layers/functional/layers/dense/vars/0"] = [[1.0]]
        file[f"layers/functional_1/layers/dense{'_1' * counts_repeats}/vars/0"] = [[2.0]]
    found = {name: dense([1]).item() for name, dense in from_keras(tmp_path).items()}
    assert found == {"a/shared": 1, "b/shared": 1, "b/own": 2}


def test_keras_is_not_imported(folders):
    code = f"""
        import sys, seqkern as sk
        sk.convert.from_keras({str(folders / "keras3/every_layer.keras")!r})
        assert not {{"keras", "tensorflow", "torch"}} & set(sys.modules)
    """
    run_code(code)
