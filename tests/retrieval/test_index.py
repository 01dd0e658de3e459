import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import Embedder, Index, InputError
from finetune.retrieval.data import read_corpus, read_queries
from tests.support import StubDecider


@pytest.fixture(scope="module")
def embedder(trained_directory):
    return Embedder.from_pretrained(trained_directory)


@given(st.integers(1, 300))
def test_chunks_fit_the_maximum_length_and_cover_the_passage(embedder, length):
    letters = [chr(ord("b") + n % 25) for n in range(length)]
    (chunks,) = embedder.tokenizer.encode_chunks([" ".join(letters)])
    ids = [row[1] for row in embedder.tokenizer.encode_texts(letters, "")]
    assert all(len(chunk) <= 48 and (chunk[0], chunk[-1]) == (2, 3) for chunk in chunks)
    assert chunks[0][1:-1] + [token for chunk in chunks[1:] for token in chunk[6:-1]] == ids


def test_search_finds_a_long_passage_by_its_last_chunk_and_returns_it_once(embedder):
    index = Index.build(embedder, {"long": "the order " * 820 + "x y " * 20, "b": "b c", "d": "d e"})
    assert index.search("x y", 1)[0].id == "long" and index.search("b c", 1)[0].score == pytest.approx(1, abs=1e-5)
    assert sorted(passage.id for passage in index.search("the order " * 23, 9)) == ["b", "d", "long"]
    route = StubDecider("REFER_TO_REGULATION", "DELEGATE", known=["DELEGATE", "REFER_TO_REGULATION"])
    cited = index.cite(route, "d e", k=1)
    other = index.cite(route, "d e")
    assert (cited.label, cited.ids, cited.passages[0].text, other.ids) == ("[REFER_TO_REGULATION]", ["d"], "d e", [])


def test_index_refuses_another_model_and_damaged_or_newer_files(
    cli, trained_directory, bert_directory, data_flags, tmp_path
):
    assert cli("embed", "index", "--model_path", trained_directory, *data_flags[2:], "--output_dir", tmp_path)[0] == 0
    search = "embed", "search", "b c the the the", "--index_path", tmp_path, "--json", "--top_k", 1
    assert json.loads(cli(*search)[1])["id"] == "0"
    assert "another model" in cli(*search, "--model_path", bert_directory)[2]
    (tmp_path / "vectors.safetensors").write_bytes(b"")
    assert "damaged" in cli(*search)[2]
    (tmp_path / "index.json").write_text('{"format_version": 2}')
    assert "too new" in cli(*search)[2]
    assert (
        "would be replaced"
        in cli("embed", "index", "--model_path", trained_directory, *data_flags[2:], "--output_dir", tmp_path)[2]
    )


def test_readers_accept_spreadsheet_exports_and_locate_invalid_rows(tmp_path):
    (corpus_path := tmp_path / "rules.csv").write_text(
        "\ufeffOur rules\n\nID;Text\n1;First rule\n;\n2;Second rule\n3;First rule\n"
    )
    (path := tmp_path / "queries.tsv").write_text("Question\tPositive IDs\nWhich，then?\t1.0\nBoth?\t2, 3\n")
    corpus = read_corpus(str(corpus_path))
    assert [(query.text, query.positive_ids) for query in read_queries(str(path), corpus)] == [
        ("Which,then?", ("1", "3")),
        ("Both?", ("2", "1", "3")),
    ]
    path.write_text("query\tpositive\nWhich?\tThird rule\n")
    assert corpus[read_queries(str(path), corpus)[0].positive_ids[0]] == "Third rule"
    path.write_text("query\tpositive_ids\nWhich?\t9\n\t1\n")
    with pytest.raises(InputError, match=r"tsv:2: no passage has the id '9'.*\n.*tsv:3: `query` is empty"):
        read_queries(str(path), corpus)
    corpus_path.write_text("id,text\n1,One\n1,Two\n")
    with pytest.raises(InputError, match="csv:3: another passage has the id"):
        read_corpus(str(corpus_path))
