"""Rows in the vision layout, passed through TRL's vision collators."""

import base64
import io

import PIL.Image
import pytest
import transformers
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from coevolve.formats.vision_rows import convert_to_vision_row
from coevolve.schema.trajectories import ToolCall
from tests.agent.tiny import save_tiny_model
from tests.support.exports import (
    LAYOUTS,
    build_rows,
    disable_telemetry,  # noqa: F401
    load_export,
    read_chat_template,
    write_export,
)

IMAGE_TOKEN = "<|image_pad|>"


def encode_image(brightness):
    buffer = io.BytesIO()
    PIL.Image.new("L", (4, 4), brightness).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


TEXT_CONVERSATION = [{"role": "user", "content": "Add 40 and 2."}, {"role": "assistant", "content": "42"}]
SCREEN_CONVERSATION = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Open the settings."},
    {"role": "user", "content": "Home screen", "images": [encode_image(10)]},
    {"role": "assistant", "tool_calls": [ToolCall("tap", {"x": 1}), ToolCall("swipe")]},
    {"role": "tool", "content": "Tapped", "images": [encode_image(20)]},
    {"role": "tool", "content": "Swiped", "images": [encode_image(30)]},
    {"role": "assistant", "content": "Opened."},
]


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    """Expands each image to one token, and leaves its pixel values unscaled."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_model(tmp_path_factory.mktemp("model")))
    tokenizer.add_special_tokens({"additional_special_tokens": [IMAGE_TOKEN], "pad_token": "</s>"})
    image_processor = transformers.CLIPImageProcessorPil(
        do_resize=False, do_center_crop=False, do_rescale=False, do_normalize=False
    )
    return transformers.LlavaProcessor(
        image_processor, tokenizer, patch_size=4, image_token=IMAGE_TOKEN, chat_template=read_chat_template("qwen3_vl")
    )


@pytest.mark.parametrize("file_type", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("layout", "expected_brightness"),
    [
        ("advantages", [10, 20, 30]),
        ("sft", [10, 20, 30]),
        ("per_turn", [10, 10, 20, 30]),
        ("preferences", [10, 10]),
    ],
)
def test_trl_collates_images_at_their_positions(layout, expected_brightness, file_type, processor, tmp_path):
    rows = map(convert_to_vision_row, build_rows(layout, TEXT_CONVERSATION, SCREEN_CONVERSATION))
    dataset = load_export(write_export(rows, file_type, tmp_path))
    collator_class = (
        DataCollatorForVisionPreference if layout == "preferences" else DataCollatorForVisionLanguageModeling
    )
    collate = collator_class(processor)
    columns = {"messages", "prompt", "completion", "chosen", "rejected", "images", "tools"} & set(dataset.column_names)
    dataset = dataset.select_columns(list(columns))

    assert "pixel_values" not in collate([dataset[0]])
    batch = collate(list(dataset))
    assert batch["pixel_values"][:, 0, 0, 0].tolist() == expected_brightness
    texts = processor.batch_decode(batch["input_ids"])
    assert "".join(texts).count(IMAGE_TOKEN) == len(expected_brightness)
    assert f"Home screen<|vision_start|>{IMAGE_TOKEN}" in texts[-1]
    if layout != "preferences":
        assert texts[-1].partition("Swiped")[2].partition("Opened.")[0].count(IMAGE_TOKEN) == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_turn_indexes_account_for_inserted_messages(layout):
    conversation = [{"role": "system", "content": "Look.", "images": [encode_image(0)]}, *SCREEN_CONVERSATION[3:]]
    for row in map(convert_to_vision_row, build_rows(layout, conversation)):
        messages = row.get("messages") or row["prompt"] + row.get("completion", row.get("chosen"))
        assert messages[1] == {"role": "user", "content": [{"type": "image"}]}
        assert {messages[turn["message"]]["role"] for turn in row["turns"] + row.get("rejected_turns", [])} == {
            "assistant"
        }


def test_tool_images_move_to_the_next_user_message_or_the_end():
    conversation = [*SCREEN_CONVERSATION[2:5], {"role": "user", "content": "Again"}, *SCREEN_CONVERSATION[3:5]]
    (row,) = map(convert_to_vision_row, build_rows("sft", conversation))
    user_parts = [message["content"] for message in row["messages"] if message["role"] == "user"]
    assert [[part["type"] for part in parts] for parts in user_parts] == [
        ["text", "image"],
        ["text", "image"],
        ["image"],
    ]
    assert row["images"] == [encode_image(10), encode_image(20), encode_image(20)]


@pytest.mark.parametrize("file_type", ["jsonl", "parquet"])
def test_default_rows_have_no_images_column(file_type, tmp_path):
    dataset = load_export(write_export(build_rows("sft", SCREEN_CONVERSATION), file_type, tmp_path))
    assert "images" not in dataset.column_names
    assert dataset[0]["messages"][2] == SCREEN_CONVERSATION[2]
