import inspect
import json
import pickle
import sys
import types

import equinox as eqx
import numpy as np
import pytest
from helpers.saved_objects import make_saved_objects

import jaxgp as gp
from jaxgp._io import pickle_migration, registry, version_1


def test_saved_objects_contain_every_registered_class(tmp_path):
    gp.save(tmp_path / "saved", make_saved_objects())
    with np.load(tmp_path / "saved") as archive:
        description = archive["description"].tobytes().decode()
    assert [name for name in registry.SAVED_CLASSES if f'"class": "{name}"' not in description] == []


@pytest.mark.parametrize("module", [gp, gp.kernels, gp.likelihoods, gp.means, gp.priors])
def test_registry_contains_every_concrete_public_class(module):
    classes = [member for name in module.__all__ if isinstance(member := getattr(module, name), type)]
    unsaved_classes = {gp.kernels.Stationary, gp.RowArguments}
    assert {cls for cls in classes if not inspect.isabstract(cls)} - unsaved_classes <= set(registry.SAVED_NAMES)


class Migrated(eqx.Module):
    renamed: int
    converted: str
    added: int = 7


VERSION_1_FIELDS = {"original": 1, "converted": "text", "dropped": 2}


def load_from_file(path, monkeypatch):
    description = {"format": "jaxgp", "version": 1, "content": {"class": "Original", "fields": VERSION_1_FIELDS}}
    np.savez(path, description=np.frombuffer(json.dumps(description).encode(), np.uint8))
    return gp.load(path)


def load_from_versioned_pickle(path, monkeypatch):
    return gp._restore_object(1, "Original", VERSION_1_FIELDS)


def load_from_unversioned_pickle(path, monkeypatch, named_tuple=False):
    attributes = {"__module__": "jaxgp._removed"}
    if named_tuple:
        monkeypatch.setitem(pickle_migration._TUPLE_FIELDS, "Original", tuple(VERSION_1_FIELDS))
        instance = type("Original", (), attributes | {"__getnewargs__": lambda _: tuple(VERSION_1_FIELDS.values())})()
    else:
        instance = type("Original", (), attributes)()
        vars(instance).update(VERSION_1_FIELDS)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "jaxgp._removed", types.SimpleNamespace(Original=type(instance)))
        path.write_bytes(pickle.dumps(instance))
    return gp.migrate_pickle(path)


def load_from_pickled_named_tuple(path, monkeypatch):
    return load_from_unversioned_pickle(path, monkeypatch, named_tuple=True)


@pytest.mark.parametrize(
    "load", [load_from_file, load_from_versioned_pickle, load_from_unversioned_pickle, load_from_pickled_named_tuple]
)
def test_migration_renames_drops_converts_and_adds_fields(load, tmp_path, monkeypatch):
    def convert_fields(fields):
        return fields | {"converted": fields["converted"].upper()}

    monkeypatch.setitem(registry.SAVED_CLASSES, "Migrated", Migrated)
    monkeypatch.setitem(registry.SAVED_NAMES, Migrated, "Migrated")
    monkeypatch.setitem(version_1.CLASS_RENAMES, "Original", "Migrated")
    monkeypatch.setitem(version_1.FIELD_RENAMES, "Migrated", {"original": "renamed", "dropped": None})
    monkeypatch.setitem(version_1.FIELD_CONVERTERS, "Migrated", convert_fields)
    loaded = load(tmp_path / "saved.npz", monkeypatch)
    assert type(loaded) is Migrated
    assert vars(loaded) == {"renamed": 1, "converted": "TEXT", "added": 7}


def test_create_instance_rejects_unknown_field():
    with pytest.raises(ValueError, match=r"VFE has fields \[\], but the saved object has fields \['unknown'\]"):
        registry.create_instance(gp.VFE, {"unknown": 1}, registry.FORMAT_VERSION)
