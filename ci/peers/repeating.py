"""Two questions for a real model: one whose answer repeats its prompt, and one whose answer does not."""

PASSAGE = (
    "The lighthouse at Skerry Point was built in 1847, after three grain ships had been lost on the reef in a single "
    "winter. Its first keeper, a retired schoolteacher named Agnes Morrow, climbed the ninety steps every evening to "
    "trim the wick and wind the clockwork. She kept a diary of the weather, the passing boats and the birds that "
    "struck the glass on foggy nights. When the supply boat failed to come in the autumn of 1861, she lived for five "
    "weeks on turnips and limpets, and the lamp never went out. The tower was given an electric light in 1932, and "
    "its last keeper left forty years later. Today a small museum in the old oil store shows her diary, her telescope "
    "and the brass bell that she rang when the fog was too thick for any light."
)
REPEAT = f"Repeat the following text exactly, word for word.\n\n{PASSAGE}"
INVENT = "Write a long story about a fox who learns to sail."
