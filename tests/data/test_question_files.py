"""Question files in the layouts that benchmarks use, and the same records held in memory."""

import base64
import io
import json
from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import vlm_lens as vl
from vlm_lens.data import load_photo, read_samples
from vlm_lens.data.preflight import checked_samples
from vlm_lens.data.samples import as_samples
from vlm_lens.errors import InputError, LimitError, PhotoError

INSTRUCTION = "\nAnswer with the option's letter from the given choices directly."
PETS = "Which pet?\nA. cat\nB. dog" + INSTRUCTION
FORMS = ["list", "jsonl", "json", "csv", "tsv", "parquet", "pandas", "pandas from parquet", "dataset"]


def encoded(photo, form="PNG"):
    photo.save(file := io.BytesIO(), form)
    return file.getvalue()


def in_base64(photo, form="PNG"):
    return base64.b64encode(encoded(photo, form)).decode()


def pixels(sample):
    return [np.asarray(load_photo(photo)).tolist() for photo in sample.image_list]


def one(record, prompt=None, **options):
    (sample,) = read_samples([record], prompt, **options)
    return sample


@pytest.fixture(params=FORMS)
def held(request, tmp_path):
    """Turns a list of records into one of the forms in which people hold them."""

    def hold(records):
        form = request.param
        path = tmp_path / f"questions.{form.split()[-1]}"
        table = pd.DataFrame(records)
        if form == "list":
            return records
        if form == "pandas":
            return table
        if form == "dataset":
            return datasets.Dataset.from_pandas(table)
        if form == "json":
            path.write_text(json.dumps(records, indent=1))
        elif form == "jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        elif form in ("csv", "tsv"):
            table.to_csv(path, sep="," if form == "csv" else "\t", index=False)
        else:
            table.to_parquet(path)
        return pd.read_parquet(path) if form == "pandas from parquet" else path

    return hold


# Layouts


def test_pope_lines(held, tmp_path):
    records = [
        {"question_id": "007", "image": "a.jpg", "text": "Is there a bench?", "label": "no"},
        {"question_id": "008", "image": "a.jpg", "text": 'Say "None",\nor more; é', "label": "NA"},
    ]
    assert read_samples(held(records), image_folder=tmp_path) == [
        vl.Sample(
            str(tmp_path / "a.jpg"),
            record["text"],
            record["label"],
            record["question_id"],
            {"question_id": record["question_id"], "label": record["label"]},
        )
        for record in records
    ]


def test_popes_json_files_hold_lines(tmp_path):
    lines = [json.dumps({"question_id": n, "image": "a.jpg", "text": f"Is it {n}?"}) for n in (1, 2)]
    (tmp_path / "pope.json").write_text("\n".join(lines))
    assert [sample.prompt for sample in read_samples(tmp_path / "pope.json")] == ["Is it 1?", "Is it 2?"]


def test_llava_conversations(held):
    words = ["<image>\nWho?", "A cat.", "Where?", "On a mat."]
    turns = [{"from": ("human", "gpt")[at % 2], "value": value} for at, value in enumerate(words)]
    records = [{"image": "a.jpg", "conversations": turns[:length]} for length in (1, 2, 4)]
    unanswered, short, long = read_samples(held(records))
    assert (unanswered.prompt, unanswered.answer) == (words[0], None)
    assert (short.prompt, short.answer) == (words[0], "A cat.")
    roles = ["user", "assistant", "user"]
    assert long.prompt == [{"role": role, "content": text} for role, text in zip(roles, words, strict=False)]
    assert long.answer == "On a mat."


def test_llava_marks_a_video_as_an_image():
    sample = one({"video": "a.mp4", "conversations": [{"from": "human", "value": "<image>\nWho?"}]})
    assert (sample.prompt, sample.images) == ("<video>\nWho?", [vl.Video("a.mp4")])


def test_messages_keep_their_pictures(held, tmp_path):
    parts = [{"type": "image", "path": "a.jpg"}, {"type": "text", "text": "Who?"}]
    (sample,) = read_samples(
        held([{"messages": [{"role": "user", "content": parts}]}]), image_folder=tmp_path
    )
    assert sample.prompt[0]["content"] == [{"type": "image", "path": str(tmp_path / "a.jpg")}, parts[1]]
    assert parts[0]["path"] == "a.jpg"


def test_the_reply_that_ends_messages_is_the_gold_answer(held):
    turns = [{"role": "user", "content": "<image>Who?"}, {"role": "assistant", "content": "A cat"}]
    record = {"images": ["a.jpg"], "messages": turns}
    samples = read_samples(held([record, record | {"answer": "A cat"}, record | {"answer": "sleeps"}]))
    asked = [(sample.prompt, sample.answer) for sample in samples]
    assert asked == [(turns[:1], "A cat"), (turns[:1], "A cat"), (turns, "sleeps")]
    for still_open in (one({"image": "a.jpg"}, turns), one(vl.Sample("a.jpg", turns))):
        assert (still_open.prompt, still_open.answer) == (turns, None)


def test_mmbench_rows(held, photos):
    first = {"index": 7, "question": "Which pet?", "hint": None, "A": "cat", "B": "dog", "C": None}
    first |= {"answer": "B", "image": "1000007"}
    second = first | {"index": 1000007, "hint": "It purrs.", "C": "None", "image": in_base64(photos[0])}
    samples = read_samples(held([first, second]))
    assert samples[0].prompt == PETS
    assert samples[1].prompt == "It purrs.\nWhich pet?\nA. cat\nB. dog\nC. None" + INSTRUCTION
    assert [(sample.id, sample.answer) for sample in samples] == [("7", "B"), ("1000007", "B")]
    assert pixels(samples[0]) == pixels(samples[1]) == [np.asarray(photos[0]).tolist()]
    with pytest.raises(PhotoError, match="row with the index 1000007"):
        list(map(pixels, read_samples(held([first]))))
    with pytest.raises(InputError, match="several rows"):
        read_samples(held([first, second, second]))


def test_options_in_a_list(held):
    records = [
        {"image": "a.jpg", "question": "Which pet?", "choices": ["cat", "dog"], "answer": n} for n in (0, 1)
    ]
    records.append(records[0] | {"answer": None})
    samples = read_samples(held(records))
    assert [(sample.prompt, sample.answer) for sample in samples] == [(PETS, "A"), (PETS, "B"), (PETS, None)]


@pytest.mark.parametrize(
    "fields",
    [
        {"options": "['cat', 'dog']", "answer": "B"},
        {"options": ["(A) cat", "(B) dog"], "answer": "(B)"},
        {"options": {"B": "dog", "A": "cat"}, "answer": "b"},
        {"candidates": ("cat", "dog"), "answer": "dog"},
        {"choice_a": "cat", "choice_b": "dog", "answer": "B. dog"},
        {"Option 1": "cat", "Option 2": "dog", "answer": np.int64(2)},
        {"option0": "cat", "option1": "dog", "answer": 1},
        {"a0": "cat", "a1": "dog", "answer": "1"},
        {"answer_choices": ["cat", "dog"], "num_choices": 2, "answer": "Dog"},
        {"multiple_choices": ["cat", "dog"], "answer": "dog."},
        {"a": "cat", "b": "dog", "c": "", "answer": "1"},
    ],
)
def test_other_spellings_of_options(fields):
    sample = one({"image": "a.jpg", "question": "Which pet?", **fields})
    assert (sample.prompt, sample.answer) == (PETS, "B")


def test_options_go_with_any_prompt_but_only_once():
    record = {"image": "a.jpg", "choices": ["cat", "dog"]}
    assert one(record, "Which pet?").prompt == PETS
    assert one(record | {"prompt": "Which? (A) cat (B) dog"}).prompt == "Which? (A) cat (B) dog"
    assert "B. dog" in one(record | {"prompt": "A cat or a dog?"}).prompt
    turns = [{"role": "user", "content": "Which pet?"}]
    assert one(record | {"messages": turns}).prompt[0]["content"] == [{"type": "text", "text": PETS}]


def test_an_answer_that_is_an_index_and_a_text():
    record = {"image": "a.jpg", "question": "How many?", "choices": ["1", "2", "5"], "answer": "1"}
    with pytest.raises(InputError, match="text or its index"):
        one(record)
    assert one(record, columns={"answer": "answer_text"}).answer == "A"
    assert one(record, columns={"answer": "answer_index"}).answer == "B"
    with pytest.raises(InputError, match="text or its index"):
        one(record | {"answer": 1})
    assert one(record | {"answer": "5"}).answer == "C"
    for beyond in (3, "D", -1, "seven"):
        with pytest.raises(InputError, match="none of the options A, B, C"):
            one(record | {"answer": beyond})


def test_an_index_counts_as_the_columns_do(held):
    record = {"image": "a.jpg", "question": "Which?", "option1": "kite", "option2": "drum"}
    samples = read_samples(held([record | {"answer": 1}, record | {"answer": 2}]))
    assert [sample.answer for sample in samples] == ["A", "B"]
    with pytest.raises(InputError, match="index from 1"):
        one(record | {"answer": 0})


def test_mmmu_places_its_numbered_photos():
    record = {"question": "Which is like <image 2>?", "options": "['<image 3>', 'none']", "answer": "A"}
    record |= {"image_1": "1.png", "image_2": "2.png", "image_3": "3.png", "image_4": None}
    sample = one(record)
    assert sample.prompt == "<image>Which is like <image>?\nA. <image>\nB. none" + INSTRUCTION
    assert sample.images == ["1.png", "2.png", "3.png"]
    assert one(record | {"question": "<image 3><image 1><image 2>", "options": "[]"}).images[0] == "3.png"
    with pytest.raises(PhotoError, match="'image_4' is empty"):
        load_photo(one(record | {"question": "<image 4>"}).images[-2])


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("name", ["COCO_val2014_000000000042.jpg", "000000000042.jpg", "42.png"])
def test_vqa_questions(tmp_path, name, indent):
    (folder := tmp_path / "photos").mkdir()
    for file in (name, "000000000420.jpg", f"._{name}"):
        (folder / file).touch()
    document = {"info": {}, "questions": [{"image_id": 42, "question": "Why?", "question_id": 42001}]}
    (path := tmp_path / "questions.json").write_text(json.dumps(document, indent=indent))
    for data in (path, document, document["questions"]):
        (sample,) = read_samples(data, image_folder=folder)
        assert (sample.images, sample.prompt, sample.id) == (str(folder / name), "Why?", "42001")
        with pytest.raises(InputError, match="image_folder="):
            checked_samples(data)
    (folder / "train_000042.jpg").touch()
    with pytest.raises(InputError, match="fits both"):
        read_samples(path, image_folder=folder)


def test_questions_by_their_id(tmp_path):
    (tmp_path / "n15.jpg").touch()
    document = {"0201": {"imageId": "n15", "question": "Is it dark?", "answer": "no"}}
    (sample,) = read_samples(document, image_folder=tmp_path)
    assert (sample.id, sample.images, sample.answer) == ("0201", str(tmp_path / "n15.jpg"), "no")


def test_coco_captions(tmp_path):
    images = [{"id": 9, "file_name": "b.jpg"}, {"id": 3, "file_name": "a.jpg"}]
    captions = [{"id": 1, "image_id": 3, "caption": "A cat."}, {"id": 2, "image_id": 9, "caption": "Sand."}]
    (path := tmp_path / "captions.json").write_text(json.dumps({"images": images, "annotations": captions}))
    samples = [(s.id, s.images, s.prompt, s.answer) for s in as_samples(path)[0]]
    assert samples == [
        ("1", str(tmp_path / "a.jpg"), "Describe the image.", "A cat."),
        ("2", str(tmp_path / "b.jpg"), "Describe the image.", "Sand."),
    ]
    with pytest.raises(InputError, match="no captions"):
        read_samples({"images": images, "annotations": [{"id": 1, "image_id": 3, "bbox": [0, 0, 1, 1]}]})


# Cells


def test_photos_in_base64(held, photos):
    noise = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)  # over csv's usual cell
    cells = [in_base64(load_photo(noise)), f"data:image/png;base64,{in_base64(photos[0])}"]
    cells += [in_base64(photos[1], "JPEG"), base64.encodebytes(encoded(photos[2], "BMP")).decode()]
    samples = read_samples(held([{"image": cell, "question": "What?"} for cell in cells]))
    expected = [noise, photos[0], load_photo(encoded(photos[1], "JPEG")), photos[2]]
    assert list(map(pixels, samples)) == [[np.asarray(photo).tolist()] for photo in expected]


def test_photos_as_bytes_and_structs_in_parquet(tmp_path, photos, monkeypatch):
    photos[1].save(tmp_path / "b.png")
    cells = [{"bytes": encoded(photos[0]), "path": "gone.png"}, {"bytes": None, "path": "b.png"}]
    columns = {"image": cells, "raw": [encoded(photo) for photo in photos[:2]], "copy": cells[:1] * 2}
    pd.DataFrame(columns).to_parquet(path := tmp_path / "a.parquet")
    for mapping in (None, {"raw": "image"}):
        samples = read_samples(path, columns=mapping)
        assert list(map(pixels, samples)) == [[np.asarray(photo).tolist()] for photo in photos[:2]]
        assert samples[0].metadata == {}
    monkeypatch.setattr(vl.limits, "input_bytes", 100)
    with pytest.raises(LimitError):
        read_samples(path)


def test_lists_of_answers(held):
    records = [{"image": "a.jpg", "question": "How many?", "answer": ["two", "2", "2"]}]
    assert read_samples(held(records))[0].answer == ["2", "two"]


def test_answers_stay_what_they_are():
    record = {"image": "a.jpg", "question": "Where?"}
    votes = [{"answer": "up", "answer_id": 1}, {"answer": "down", "answer_id": 2}]
    assert one(record | {"answers": votes}).metadata == {"answers": votes}
    assert one(record | {"answers": votes}, columns={"answers": "answer"}).answer == ["up", "down"]
    for text in ("[0.1, 0.2]", '["a", "b"]', "None", " x "):
        assert one(record | {"answer": text}).answer == text
    with pytest.raises(InputError, match="token ids"):
        one(record | {"answer": [10, 20]})
    table = pd.DataFrame([record | {"answer": 2}, record])
    assert [sample.answer for sample in read_samples(table)] == ["2", None]


def test_a_class_label_answers_with_its_name():
    table = datasets.Dataset.from_dict({"image": ["a.jpg"] * 2, "gold": [1, -1]})
    table = table.cast_column("gold", datasets.ClassLabel(names=["no", "yes"]))
    assert [sample.answer for sample in read_samples(table, columns={"gold": "answer"})] == ["yes", None]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('image,question\r\na.jpg,"Où, là?"\r\n', "utf-8-sig"),
        ("\nImage;Question;;\n;;;\na.jpg;Où, là?;;\n", "utf-8"),
        ("sep=;\nimage;question\na.jpg;Où, là?", "utf-8"),
        ("image\tquestion\na.jpg\tOù, là?", "utf-16"),
        (',image , question\n0, a.jpg , "Où, là?"', "utf-8"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, encoding):
    (path := tmp_path / "a.CSV").write_bytes(text.encode(encoding))
    assert read_samples(path) == [vl.Sample(str(tmp_path / "a.jpg"), "Où, là?")]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "image,question\na.jpg,Red, or blue?", "line 2 has more cells"),
        ("a.csv", 'image,question\na.jpg,"Red?\nb.jpg,Blue?', "line 2 can't be split"),
        ("a.tsv", 'image\tquestion\na.jpg\t"STOP" is written?', "line 2 can't be split"),
        ("a.csv", "image,question,question\na.jpg,Red?,Blue?", "two columns"),
        ("a.csv", "image,question\n", "no records"),
        ("a.csv", 'image,question\na.jpg,"Red\nor blue?"\nb.jpg,', "line 4: .* no question"),
        ("a.csv", "image,question,choices\na.jpg,Which?,['cat' 'dog']", "is a list such as"),
        ("a.parquet", "image", "can't be read as Parquet"),
        ("a.xlsx", "", "Save it as CSV"),
    ],
)
def test_a_faulty_table_is_named(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        as_samples(tmp_path / name)


def test_batches_are_refused(photos):
    rows = [{"image": f"{n}.png", "question": "What?", "label": n} for n in range(4)]
    loader = torch.utils.data.DataLoader(rows, batch_size=2)
    for data in (
        loader,
        iter(loader),
        list(loader),
        next(iter(loader)),
        torch.utils.data.DataLoader(["a.png"]),
    ):
        with pytest.raises(InputError, match="DataLoader"):
            read_samples(data)
    with pytest.raises(InputError, match="columns"):
        read_samples({"image": photos[:2], "objects": [{"box": 1}, {"box": 2}]})
    assert read_samples(torch.utils.data.DataLoader(rows, batch_size=None)) == read_samples(rows)
    assert one({"image": ["a.png", "b.png"], "question": "Which?"}).images == ["a.png", "b.png"]


# Whose prompt is asked


@pytest.mark.parametrize(
    "fields",
    [
        {"problem": "count the dogs"},
        {"userQuery": "dogs"},
        {"q": "how many dogs?"},
        {"q": "图中有几只猫"},
        {"Q": "dogs"},
        {"ques": "dogs"},
        {"question_en": "colour of the bus"},
        {"sent": "what color is the bus"},
        {"sent": "有几只狗\uff1f"},
        {"task": "Count the dogs"},
        {"text": "Two dogs on a lawn."},
        {"dialog": [{"speaker": "me", "says": "How many dogs?"}]},
    ],
)
def test_a_field_that_could_be_the_question(fields):
    (key,) = fields
    record = {"image": "a.jpg", **fields}
    with pytest.raises(InputError, match=f"Record 1: .*--column {key}=prompt"):
        one(record)
    assert one(record, "Look.").prompt == "Look."
    assert one(record, columns={key: "metadata"}) == vl.Sample("a.jpg", metadata=fields)


def test_labels_and_captions_are_no_questions():
    fields = {"class_name": "great white shark", "caption": "A shark swims.", "question_type": "yes/no"}
    fields |= {"url": "http://a.test/b?size=2", "taken": "2013-11-21 00:20:22", "a": 1, "b": 2}
    (sample,) = as_samples([{"image": "a.jpg", **fields}])[0]
    assert (sample.prompt, sample.metadata) == ("Describe the image.", fields)
    assert one({"image": "a.jpg", **fields}, "Look.").prompt == "Look."


def test_fields_in_another_letter_case():
    sample = one({"image": "a.jpg", "Question": "Why?", "ANSWER": "So.", "Video": "none"})
    assert sample == vl.Sample("a.jpg", "Why?", "So.", metadata={"Video": "none"})


def test_a_missing_question_never_becomes_the_default(held):
    records = [{"image": "a.jpg", "question": "Why?"}, {"image": "a.jpg", "question": None}]
    with pytest.raises(InputError, match="'question' but no question"):
        read_samples(held(records))
    assert [sample.prompt for sample in read_samples(held(records), "Look.")] == ["Why?", "Look."]


@pytest.mark.parametrize("fields", [{"question_id": 1}, {"A": "cat", "B": "dog"}, {"question": " "}])
def test_other_signs_of_a_missing_question(fields):
    with pytest.raises(InputError, match="but no question"):
        one({"image": "a.jpg", **fields})


def test_the_calls_prompt_beside_the_records():
    record = {"image": "a.jpg", "question_id": 1, "text": "A dog?"}
    with pytest.warns(UserWarning, match="prompt is unused"):
        assert one(record, "Look.").prompt == "A dog?"
    template = "Q: {question} {yes} or no."
    sample = one(record, template)
    assert sample.prompt == one(sample, template).prompt == "Q: A dog? {yes} or no."
    choice = {"image": "a.jpg", "question": "Which pet?", "choices": ["cat", "dog"]}
    assert one(choice, "{question}\nLetter:").prompt == "Which pet?\nA. cat\nB. dog\nLetter:"
    with pytest.raises(InputError, match="no question to put there"):
        one("a.jpg", template)


def test_text_with_a_gold_answer_is_asked_whatever_the_calls_prompt():
    record = {"image": "a.jpg", "text": "Is there a kite?"}
    with pytest.warns(UserWarning, match="prompt is unused"):
        sample = one(record | {"label": "no"}, "Answer yes or no.")
    assert (sample.prompt, sample.answer) == ("Is there a kite?", "no")
    with pytest.raises(InputError, match="its question or a caption"):
        one(record, "Answer yes or no.")
    assert one(record, "Look.", columns={"text": "metadata"}).prompt == "Look."


def test_an_empty_prompt_hides_no_question():
    record = {"image": "a.jpg", "prompt": ""}
    assert one(record).prompt == ""
    assert one(record | {"question": "How many?"}).prompt == "How many?"
    with pytest.raises(InputError, match="'query' could be one"):
        one(record | {"query": "How many?"})


# Lost photos


def test_an_empty_photo_cell_never_runs_as_text(held, gemma, photos):
    data = held([{"image": cell, "question": "What?"} for cell in (in_base64(photos[0]), None, "")])
    with pytest.raises(PhotoError, match="'image' is empty"):
        gemma.prepare_batch(data)
    with pytest.raises(PhotoError, match=r"(?s)2 of 3 .*Sample 2: .*'images' to \[\]"):
        checked_samples(read_samples(data))


def test_lost_photos_can_be_skipped(gemma, photos):
    norm = vl.probe(sites="blocks.0.hook_resid_post")(lambda x, ctx: x.norm())
    cells = [
        photos[0],
        float("nan"),
        [photos[1], None],
        {"bytes": None, "path": None},
        in_base64(photos[0])[:301],
    ]
    records = [{"image": cell, "id": n} for n, cell in enumerate(cells)]
    with pytest.warns(UserWarning, match="4 unreadable"):
        (result,) = gemma.probe(records, norm, skip_unreadable=True, progress=False).values()
    assert list(result.meta["skipped"]) == list("1234")


@pytest.mark.parametrize("fields", [{"image_path": "a"}, {"src": "a.JPG"}, {"x": [b"a"]}, {"img": 7}])
@pytest.mark.parametrize(
    "question",
    [
        {"question": "Why?"},
        {"image": None, "prompt": "Why?"},
        {"messages": [{"role": "user", "content": "Why?"}]},
    ],
)
def test_a_photo_under_another_name(fields, question):
    with pytest.raises(InputError, match=f"--column {next(iter(fields))}=image"):
        one(fields | question)


def test_text_alone(held):
    records = [{"images": [], "prompt": "Hi"}, {"images": ["a.jpg"], "prompt": "Hi"}]
    assert [len(sample.image_list) for sample in read_samples(held(records))] == [0, 1]


def test_a_lost_photo_is_lost_when_it_comes_alone(gemma):
    record = {"image": None, "question": "What?"}
    turns = [{"role": "user", "content": "What?"}]
    for lost in (record, {"image": None, "messages": turns}, {"video": None, "question": "What?"}):
        with pytest.raises(PhotoError, match="is empty"):
            gemma.prepare(lost)
    with pytest.raises(PhotoError, match="is empty"):
        list(torch.utils.data.DataLoader([record], collate_fn=gemma.adapter.prepare_batch))
    with pytest.raises(PhotoError, match="is empty"):
        gemma.prepare_batch([None], "What?")
    assert one({"messages": turns}) == vl.Sample(None, turns)
    assert not gemma.prepare(None, "What?").mask("image").any()


# columns= and image_folder=


def test_columns(held, tmp_path):
    record = {
        "left": "a.jpg",
        "right": "b.jpg",
        "problem": "Which pet?",
        "x": "cat",
        "y": "dog",
        "gold": "dog",
    }
    record |= {"question": "Q7", "uid": "007"}
    columns = {"left": "images", "right": "images", "problem": "prompt", "x": "A", "y": "B", "gold": "answer"}
    (sample,) = read_samples(held([record]), columns=columns | {"uid": "id"}, image_folder=tmp_path)
    files = [str(tmp_path / "a.jpg"), str(tmp_path / "b.jpg")]
    assert replace(sample, metadata={}) == vl.Sample(files, PETS, "B", "007")
    assert (sample.metadata["question"], sample.metadata["gold"]) == ("Q7", "dog")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"columns": {"problm": "prompt"}}, "names 'problm', but the records have"),
        ({"columns": {"prompt": "problem"}}, "Your name comes first"),
        ({"columns": {"problem": "prompt", "image": "prompt"}}, "several fields"),
        ({"columns": ["problem"]}, "maps your names to ours"),
        ({"image_folder": "nowhere"}, "No such folder"),
    ],
)
def test_a_wrong_mapping_is_never_ignored(options, words):
    records = [{"image": "a.jpg", "problem": "Why?"}]
    for data in (records, iter(records)):
        with pytest.raises(InputError, match=words):
            read_samples(data, "Look.", **options)


def test_an_image_folder_is_for_records_and_paths(tmp_path):
    assert one("a.jpg", image_folder=tmp_path).images == str(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="image_folder="):
        one(vl.Sample("a.jpg"), image_folder=tmp_path)


def test_a_records_settings_dont_pass_as_metadata():
    for record, key in (
        ({"image": "a.jpg", "max_pixels": 9}, "max_pixels"),
        ({"video": "a.mp4", "fps": 2}, "fps"),
    ):
        with pytest.raises(InputError, match=f"'{key}' can't be applied"):
            one(record)
        assert key in one(record, columns={key: "metadata"}).metadata


def test_a_record_has_one_field_of_photos():
    assert one({"image": "a.png", "images": []}).images == "a.png"
    with pytest.raises(InputError, match="both 'image' and 'images'"):
        one({"image": "a.png", "images": ["b.png"]})
