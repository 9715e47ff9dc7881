"""Questions whose answers a program can check, and text of kinds that the posterior was not fitted on."""

import random

_CAPITALS = """
France:Paris Japan:Tokyo Italy:Rome Egypt:Cairo Peru:Lima Kenya:Nairobi Canada:Ottawa Australia:Canberra
Turkey:Ankara Morocco:Rabat Nigeria:Abuja Vietnam:Hanoi Norway:Oslo Ghana:Accra Nepal:Kathmandu
Uruguay:Montevideo Mongolia:Ulaanbaatar Slovenia:Ljubljana Belize:Belmopan Bhutan:Thimphu Eritrea:Asmara
Malawi:Lilongwe Suriname:Paramaribo Tajikistan:Dushanbe Botswana:Gaborone Namibia:Windhoek Laos:Vientiane
Oman:Muscat Fiji:Suva Gabon:Libreville Lesotho:Maseru Moldova:Chisinau Tanzania:Dodoma Myanmar:Naypyidaw
Kyrgyzstan:Bishkek Liechtenstein:Vaduz Mauritania:Nouakchott Guyana:Georgetown Samoa:Apia Zambia:Lusaka
Niger:Niamey Chad:N'Djamena Rwanda:Kigali Latvia:Riga Ecuador:Quito Turkmenistan:Ashgabat
Montenegro:Podgorica Gambia:Banjul
"""


def capitals():
    """Each is a prompt, and how a right answer starts."""
    pairs = (pair.split(":") for pair in _CAPITALS.split())
    return [(f"{country}'s capital is the city of", f" {city}") for country, city in pairs]


def arithmetic(count, seed):
    draws = random.Random(seed)
    pairs = [(draws.randint(2, 12), draws.randint(2, 25)) for _ in range(count)]
    return [(f"2*3=6\n{a}*{b}=", f"{a * b}\n") for a, b in pairs]


def unfamiliar(passages, seed):
    """The same words in a random order, and programs."""
    draws = random.Random(seed)
    shuffled = [" ".join(draws.sample(text.split(), len(text.split()))) for text in passages]
    names = [draws.sample(["total", "count", "value", "index", "size", "item"], 3) for _ in passages]
    programs = [
        f"def f({a}, {b}):\n    {c} = {a} * {draws.randint(2, 99)} + {b}\n    return {c} - {a}\n"
        for a, b, c in names
    ]
    return {"shuffled words": shuffled, "programs": programs}
