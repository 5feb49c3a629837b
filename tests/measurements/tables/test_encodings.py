"""Text is read right, or refused with the cause. It is never garbled."""

import json

import pytest

from import_samples import save
from latpred import GpuSpec, LatpredError, read
from latpred.measurements import tables

ROW = "gemm,H100,4096,4096,4096,0.2,{}\r\n"
HEADER = "op,gpu,M,N,K,gpu_time_ms,model\r\n"


def models(folder, text, encoding):
    return set(tables.read_table(save(folder, text.encode(encoding)))["model"])


@pytest.mark.parametrize("plain_rows", [0, 300])
@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp1251", "Большая модель"),
        ("cp1251", "я"),
        ("koi8_r", "модель"),
        ("shift_jis", "モデル"),
        ("gbk", "测试模型"),
        ("euc_kr", "모델"),
        ("cp1250", "Łódź"),
        ("cp1250", "předpověď"),
        ("cp1254", "ağ küçük"),
        ("mac_roman", "Größe"),
        ("cp850", "café"),
    ],
)
def test_a_code_page_that_could_be_another_is_refused(tmp_path, encoding, name, plain_rows):
    text = HEADER + ROW.format("net") * plain_rows + ROW.format(name)
    with pytest.raises(LatpredError, match=f"line {plain_rows + 2}: it is not UTF-8.*CSV UTF-8"):
        models(tmp_path, text, encoding)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *((encoding, "Модель 模型 é") for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *(("cp1252", name) for name in ("café", "Größe", "net 1\xa0234")),
    ],
)
def test_what_excel_and_powershell_write_is_read(tmp_path, encoding, name):
    assert models(tmp_path, HEADER + ROW.format(name), encoding) == {name}


def test_a_title_in_any_code_page_does_no_harm(tmp_path):
    assert models(tmp_path, "Замеры\r\n" + HEADER + ROW.format("net"), "cp1251") == {"net"}


@pytest.mark.parametrize(("encoding", "remark"), [("cp1252", "für 35°C, ±3 µs"), ("gbk", "测试")])
def test_so_does_a_column_that_an_import_drops(tmp_path, encoding, remark):
    text = HEADER.replace("model", remark) + ROW.format(remark)
    assert read(save(tmp_path, text.encode(encoding))).usable["gpu_time_ms"].tolist() == [0.2]


def test_a_long_file_is_utf_8_wherever_its_sample_ends(tmp_path):
    for shift in range(3):
        name = "x" * shift + "模" * 400_000
        assert models(tmp_path, HEADER + ROW.format(name), "utf-8") == {name}


def test_json_and_specs_are_held_to_the_same_rule(tmp_path):
    record = json.dumps({"op": "add", "gpu": "L4", "model": "Модель"}, ensure_ascii=False)
    with pytest.raises(LatpredError, match="line 1: it is not UTF-8"):
        models(tmp_path, record, "cp1251")
    with pytest.raises(LatpredError, match="it is not UTF-8"):
        GpuSpec.from_file(save(tmp_path, 'id = "Карта"'.encode("cp1251"), "card.toml"))
