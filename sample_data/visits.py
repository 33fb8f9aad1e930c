"""Print five weeks of generated visits, up to now. Oslo's drift up, and Berlin's stop for six hours."""

import json
import math
import random
from datetime import UTC, datetime, timedelta

HOURS = 5 * 168
USUAL = {"Lisbon": 30, "Berlin": 25, "Oslo": 20}  # visits an hour

dice = random.Random(0)
now = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
for ago in range(HOURS, -1, -1):
    hour = now - timedelta(hours=ago)
    for city, usual in USUAL.items():
        rate = usual * (1 + 0.6 * math.sin(ago / 24 * math.tau))
        if city == "Oslo":
            rate *= 1 + max(0, 1 - ago / 72)
        visits = 0 if city == "Berlin" and 24 <= ago < 30 else round(dice.gauss(rate, math.sqrt(rate)))
        for _ in range(visits):
            print(json.dumps({"city": city, "seen_at": hour.isoformat()}))
