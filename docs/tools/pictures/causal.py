"""The pictures of causal.md."""

import vlm_lens as vl

QUESTION = "Is there a cat in the picture? Answer yes or no."


def draw(model, photos):
    cat = photos["cat"]
    margin = vl.logit_difference(model, "Yes", "No")
    heads = vl.edits.patch(
        model, photos["coffee"], sites="blocks.*.attn.hook_z", prompt=QUESTION, tokens="last"
    )
    by_head = model.sweep(cat, heads, QUESTION, by=("site", "head"), objective=margin, batch_size=16)
    estimate = model.sweep(cat, heads, QUESTION, by=("site", "head"), objective=margin, method="attribution")
    print(
        "Largest effects:",
        by_head.to_pandas().nsmallest(3, "effect")[["site", "head", "effect"]],
        by_head["baseline"].item(),
        sep="\n",
    )
    print("Correlation with attribution:", by_head.to_pandas()["effect"].corr(estimate.to_pandas()["effect"]))
    yield "head-sweep.png", by_head.plot()

    blind = vl.edits.block_attention(model)
    figure = model.sweep(cat, blind, QUESTION, objective=margin, batch_size=16).plot(label="1 layer")
    windows = model.sweep(cat, blind, QUESTION, objective=margin, window=7, batch_size=16)
    yield "window-sweep.png", windows.plot(ax=figure.axes[0], label="7 layers")

    for strength in (0, 0.5, 1, 2):
        steer = vl.edits.steer(model, photos["coffee"], photos["rocket"], strength=strength)
        reply = model.generate(
            model.prepare(photos["astronaut"], "Describe the image in one sentence."), 16, edits=steer
        )
        print(f"Steered by {strength}: {reply}")
