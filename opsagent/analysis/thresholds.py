"""The thresholds behind a verdict, each with its reason.

A *strength* is the size of a change on a log scale, in units of the baseline's spread. On a steady
series, 4 is a rise to 1.5 times the level, and 9 to 2.5 times. A *severity* is
`log(1 + strength / 10)` times the signal's weight. A *significance* is a log-likelihood ratio: 7 is
about one chance in a thousand. A *doubt* makes the verdict `inconclusive`, but never `incident`.
"""

from opsagent.util.units import HOUR, MINUTE

# --- The defaults of the `thresholds` setting: the error rate and the slowdown that matter ---
ERROR_RATE = 0.01  # Most availability objectives are 99% or better.
SLOWDOWN = 2.5  # Latency doubles under ordinary load too often to page anyone for that.

# --- Whether a series changed ---
ABNORMAL = 4.0  # A change is abnormal from this strength; healthy services vary by less.
DOUBTFUL = 7.0  # A fact with this strength rules out `healthy`, but is not an incident.
MIN_SPREAD = 0.1  # A baseline is assumed to vary by at least 10%, so small wobbles raise no alarm.
MAX_SPREAD_FROM_OUTLIERS = 0.35  # A few wild baseline samples must not hide all later trouble.
FULL_BASELINE_SAMPLES = 12  # With fewer samples, a change is compared with everything before it.
MIN_BASELINE_SAMPLES = 4  # Fewer samples than this cannot show how much a series varies.
SUSTAINED_SECONDS = 45  # Without counts, a shorter change may be a single slow request.
MIN_REQUESTS = 100  # A percentile of fewer requests is unreliable, so its change counts for less.
MIN_SLOW_REQUESTS = 8  # A slow percentile counts for less if fewer requests than this were slow.
HABIT_HEIGHT = 0.8  # A spike is habitual if the baseline has one at least this share of its height.
HABIT_FACTOR = 1 / 3  # A habitual spike that has recovered keeps this share of its strength.
SEVERE_RISE_FACTOR = 10  # A rise this large that lasts minutes is a doubt, even if it recurs.
UNKNOWN_CHANGE_FACTOR = 2  # A metric of unknown meaning must leave its range by this factor.
VANISHED_STRENGTH = 14.0  # A service gets this strength if only its own telemetry stops.

# --- Counts of failed requests and of log lines ---
MIN_SIGNIFICANCE = 6.0  # The bar is high because hundreds of stretches are tested per series.
# Error rates are averaged over at least this long, as in alerts: 2% in one scrape is no outage.
ERROR_RATE_SECONDS = 5 * MINUTE
COUNT_SCALE = 5  # Few events cap the strength: it takes 4 to be abnormal and 9 for an incident.
EXCEPTION_WEIGHT = 2.5  # An exception or a panic means broken code; an error line may be routine.
# In ranking, a few failures that are a large share of the requests get up to this factor more.
MAX_SHARE_CREDIT = 2
REJECTION_FLOOR = 0.05  # A few percent of 4xx responses are normal in any API.
REDIRECT_RISE = 0.25  # The share of 3xx must rise this much, as log-ins redirect all the time.
MIN_UNLEVELLED_LINES = 20  # A new line of unknown level counts only once it repeats this often.

# --- Levels that are bad whatever the baseline ---
DOUBT_ERROR_RATE = 0.05  # This error rate rules out `healthy` for a service that was asked about.
HIGH_ERROR_RATE = 0.1  # This error rate rules out `healthy`. Without a baseline, it is an incident.
INCIDENT_ERROR_RATE = 0.5  # This error rate is an incident even if it has always been so high.
NEARLY_FULL = 0.95  # A pool, a disk or a memory limit this full has no room for the next burst.
FLOOD_LINES = 100  # A failure that is logged this often a minute is more than background noise.
SLOW_SECONDS = 1.0  # Users notice this latency, so without a baseline it rules out `healthy`.
# Clients give up at this latency. It is a doubt even if steady, unless the day before had it too.
VERY_SLOW_SECONDS = 10.0
TRAFFIC_DIP = 0.5  # Traffic above this share of normal is only a dip, which is common.
TRAFFIC_COLLAPSE = 0.25  # A fall to this share is an incident; failovers cause smaller falls.
TRAFFIC_STOPPED = 0.05  # This share of traffic counts as none, since health checks continue.

# --- Episodes ---
LULL_SECONDS = 90  # This long at a normal level ends an episode. Scraping causes shorter lulls.
FLAPPING_SECONDS = 10 * MINUTE  # Three bursts this close together are one flapping fault.
BLUR_SECONDS = 90  # Scrape intervals and rate windows move an onset by about this much.
RELATED_SECONDS = 5 * MINUTE  # Trouble in a service reaches its callers within this time.
ASKED_WITHIN_SECONDS = 3 * MINUTE  # The times that people give are off by about this much.

# --- The verdict, from the summed severity of one service's episode ---
INCIDENT = 0.6  # On a steady service, this is about 2.5 times the latency, or 1% errors.
DOUBT = 0.35  # This is about 1.5 times the latency, which is too much to call healthy.
MISSING_DATA_SHARE = 0.25  # If this share of the window has no data, trouble could be hidden in it.
MAX_DOUBT = 0.5  # A doubt's severity is capped here, so that it never becomes an incident.
# Among many services, some look bad by chance. One that nobody asked about needs a significance of
# CHANCE_BAR + CHANCE_BAR_GROWTH * log(number of services).
CHANCE_BAR = 6.0
CHANCE_BAR_GROWTH = 3.0
ONGOING_BAR_GROWTH = 1.0  # The bar grows less for ongoing trouble, which is less often chance.

# --- The severity of a fault that a state shows, which has no strength ---
FAULT_SEVERITIES = {"down": 1.5, "degraded": 0.8, "doubt": 0.4}
STANDING_FACTOR = 0.5  # Most clusters have something that has been broken for days.

# --- The weight of a signal, where it is not 1 ---
MEMORY_WEIGHT = 0.5  # Heaps and caches also grow in healthy services.
CALLS_WEIGHT = 0.5  # Releases and caches change which calls are made.
KNOWN_ERROR_WEIGHT = 0.6  # An error line that is in the baseline varies with the mix of requests.
MILD_FAILURE_WEIGHT = 0.8  # The line describes a failure, but was logged below the error level.
WARNING_WEIGHT = 0.4  # The line is a new warning that describes no failure.
KNOWN_WARNING_WEIGHT = 0.2  # The line is such a warning, and is also in the baseline.
BRIEF_SECONDS = 5 * MINUTE  # A change that recovers sooner counts for less, down to a half.
NO_IMPACT_FACTOR = 0.6  # A cause such as CPU rose, but latency and errors stayed normal.
CPU_BURST_FACTOR = 0.25  # Such a rise in CPU is already over. New pods and jobs cause these.
# A service with under this share of the asked service's requests counts for less, down to a half.
LITTLE_TRAFFIC = 0.05

# --- Excuses ---
MIN_RECURRENCES = 2  # A single earlier occurrence may be a coincidence, or the same fault.
SAME_RISE = 0.7  # An earlier rise must reach this share of the current one, on a log scale.
SAME_DURATION = 0.6  # It must also last this share as long, since a job's run time varies.
SAME_BURST = 0.25  # An earlier burst needs only this share of the lines, as bursts vary widely.
JOB_JITTER_SECONDS = 10 * MINUTE  # A scheduled job may start this much earlier or later.
# A longer change is not a burst, and is excused only if it recurs at the same time of day.
BURST_SECONDS = 20 * MINUTE
HARMLESS_BURST_SECONDS = 5 * MINUTE  # Briefer error lines are excused if no request fails.
MIN_BURST_LINES = 20  # A harmless burst of fewer lines is not even a doubt.
BURST_HISTORY_SECONDS = 24 * HOUR  # A day of history shows bursts that are hours apart.
ROLLOUT_SECONDS = 15 * MINUTE  # A warm-up that takes longer is trouble, whatever started it.
HOTFIX_SECONDS = 5 * MINUTE  # Trouble that outlasts a release by more was not fixed by it.
MAX_WARM_UP_SLOWDOWN = 5  # Cold caches and JIT compilers slow a service by up to this factor.
SAME_LEVEL = 1.5  # Two levels within this factor of each other count as the same.
LOAD_FACTOR = 1.5  # CPU and pool use may grow this much faster than traffic and still be load.
SATURATED = 0.9  # Load does not excuse a CPU or a pool that is fuller than this.

# --- Attribution ---
VICTIM_FACTOR = 0.15  # A symptom that something else explains keeps this share of its score.
CALLER_CREDIT = 0.5  # An origin gains this share of the worst symptom that it explains.
NOT_FELT_FACTOR = 0.6  # A symptom that no caller noticed is less likely the one asked about.
MIRROR_FACTOR = 0.5  # A busier service has the same symptom, and either may be the other's proxy.
INDIRECT_FACTOR = 0.25  # When a service loses its traffic, the fault is usually in front of it.
ENDED_EARLIER_FACTOR = 0.5  # The episode was over before the time that was asked about.
FAR_ONSET_FACTOR = 0.6  # The episode began long before or after that time.
RUNNER_UP_FACTOR = 0.75  # The other suspects keep this share when a rule only weakly favours one.
NOTABLE_SHARE = 0.25  # Anything under this share of the worst anomaly or top score is ignored.
MIN_SCORE = 0.06  # A suspect with a lower score is not worth the reader's time.

# --- Confidence ---
HIGH_CONFIDENCE_SEVERITY = 1.0  # `high` needs about five times the latency, or two bad signals.
CLEAR_LEAD = 1.5  # `high` also needs this many times the runner-up's score.
LEAD = 1.2  # `medium` needs this many times the runner-up's score. Closer scores are a tie.

# --- Triggers ---
# A release can be the trigger for this long, as it takes time to roll out and fill a pool or heap.
TRIGGER_SECONDS = 30 * MINUTE
SUDDEN_TRIGGER_SECONDS = 10 * MINUTE  # Lost capacity shows at once, so it has a shorter limit.
# A release that ran well for this long is a less likely trigger than a change at the onset.
RAN_WELL_SECONDS = 5 * MINUTE
