"""The one table of thresholds behind a verdict, each with its reason.

A *strength* is a rise in units of the baseline's own spread, on a log scale. On a steady series,
4 is half as much again and 9 is 2.5 times as much. A *severity* is `log(1 + strength / 10)`
times the signal's weight. A *significance* is a log-likelihood ratio: 7 is about one chance in
a thousand.
"""

from opsagent.util.units import HOUR, MINUTE

# What matters by default. The setting `thresholds` overrides both.
ERROR_RATE = 0.01  # a usual objective is 99% or better
SLOWDOWN = 2.5  # latency doubles under ordinary load too often to page anyone

# Whether a series changed
ABNORMAL = 4.0  # a strength; anything less is within the scatter of healthy services
DOUBTFUL = 7.0  # the strength of a fact that withholds `healthy` and no more
MIN_SPREAD = 0.1  # no baseline counts as steadier than ±10%, or any wobble would be an alarm
MAX_SPREAD_FROM_OUTLIERS = 0.35  # a few wild samples must not hide all later trouble
FULL_BASELINE = 12  # samples; with fewer, each change is compared with what precedes it
MIN_BASELINE = 4  # samples; fewer show no spread at all
SUSTAINED_SECONDS = 45  # where there are no counts, anything shorter may be one slow request
MIN_REQUESTS = 100  # a percentile of fewer requests is a handful of anecdotes
MIN_SLOW_REQUESTS = 8  # with 20 requests a step, the p99 is one request
HABIT_HEIGHT = 0.8  # an earlier spike of this share of its height makes a spike a habit
HABIT_FACTOR = 1 / 3  # for a spike that has recovered, and that the baseline also had
GRAVE_FACTOR = 10  # a rise of this size for minutes stays a doubt, however often it comes
UNKNOWN_CHANGE_FACTOR = 2  # beyond its earlier range, for a figure whose meaning is not known
VANISHED = 14.0  # the strength of telemetry that stops while other services' goes on

# Counts of failed requests and of log lines
MIN_SIGNIFICANCE = 6.0  # a few hundred stretches are tried in each series
ERROR_RATE_SECONDS = 5 * MINUTE  # as in alerts: 2% of the requests of one scrape are no 2% outage
COUNT_SCALE = 5  # the strength that a count supports: 4 events are abnormal, 9 an incident
EXCEPTION_WEIGHT = 2.5  # code that throws or panics is broken; an error line may be routine
MAX_SHARE_CREDIT = 2  # among suspects, a few sure failures count by their share, up to this factor
REJECTION_FLOOR = 0.05  # a few percent of 4xx are normal in any API
REDIRECT_RISE = 0.25  # of all requests; log-ins and moved pages redirect fewer all the time
MIN_UNLEVELLED_LINES = 20  # a new line whose level is unknown says little until it repeats

# Levels that are bad whatever the baseline
SOME_FAIL = 0.05  # withholds `healthy` from a service that was asked about
MANY_FAIL = 0.1  # withholds `healthy`; an incident in a service that has no baseline
MOST_FAIL = 0.5  # an incident even if it has always been so
NEARLY_FULL = 0.95  # of a pool, a disk or a memory limit: the next burst will not fit
FLOOD_LINES = 100  # a minute, of one failing line: more than the background noise of a service
SLOW_SECONDS = 1.0  # with no baseline, a latency that people notice withholds `healthy`
VERY_SLOW_SECONDS = 10.0  # clients give up; with no day before, being steady does not excuse it
TRAFFIC_DIP = 0.5  # of the usual rate; among many services, some always dip less than this
TRAFFIC_COLLAPSE = 0.25  # of the usual rate; smaller falls also come from campaigns and failovers
TRAFFIC_STOPPED = 0.05  # of the usual rate; health checks keep it above zero

# Episodes
LULL_SECONDS = 90  # a calm of this length ends an episode; scrapes alone leave shorter ones
FLAPPING_SECONDS = 10 * MINUTE  # three bursts this close are one fault that comes and goes
BLUR_SECONDS = 90  # scrapes and rate windows shift an onset by about this much
RELATED_SECONDS = 5 * MINUTE  # trouble reaches a caller within this time
ASKED_WITHIN_SECONDS = 3 * MINUTE  # people place an incident no more exactly

# The verdict, from the summed severity of one service's episode
INCIDENT = 0.6  # about 2.5 times the latency, or 1% errors, on a steady service
DOUBT = 0.35  # about half as much latency again is too much to call healthy
HOLE_SHARE = 0.25  # of the window: with this much unmeasured, trouble could hide in it
MAX_DOUBT = 0.5  # the most that a doubt can weigh
CHANCE_BAR = 6.0  # the significance that a service needs if nobody asked about it...
CHANCE_BAR_GROWTH = 3.0  # ...plus this times the logarithm of the number of services
ONGOING_BAR_GROWTH = 1.0  # the same for what still goes on, which far fewer stretches can do

# The weight of a signal, where it is not 1
MEMORY_WEIGHT = 0.5  # heaps and caches grow in healthy services
CALLS_WEIGHT = 0.5  # releases and caches change which calls are made
KNOWN_ERROR_WEIGHT = 0.6  # an error line that was there before swells with the mix of requests
MILD_FAILURE_WEIGHT = 0.8  # its words speak of failure, but its author chose a milder level
WARNING_WEIGHT = 0.4  # a new line that names no failure, at a level that might
KNOWN_WARNING_WEIGHT = 0.2  # the same, where it was there before
BRIEF_SECONDS = 5 * MINUTE  # a level that recovers sooner counts for less, down to a half
NO_IMPACT_FACTOR = 0.6  # a lone cause, such as CPU, beside normal latency and errors
LITTLE_TRAFFIC = 0.05  # of the asked service's requests: a smaller one counts for less, to a half
CPU_BURST_FACTOR = 0.25  # the same where it is over: new pods and jobs burn CPU for a while

# Excuses
MIN_RECURRENCES = 2  # one earlier occurrence can be a coincidence, or the same fault
SAME_RISE = 0.7  # an earlier rise counts if it went this much of the way, on a log scale
SAME_DURATION = 0.6  # and lasted this much as long, since the same job takes varying time
SAME_BURST = 0.25  # an earlier burst counts from this share of the lines; their sizes vary widely
JOB_JITTER_SECONDS = 10 * MINUTE  # a scheduled job does not start on the same second each time
BURST_SECONDS = 20 * MINUTE  # anything longer is a level, and must repeat at the same time of day
PASSING_SECONDS = 5 * MINUTE  # error lines that stop sooner, with no failed request, are a hiccup
MIN_BURST_LINES = 20  # a hiccup of fewer lines is not even a doubt
BURST_HISTORY_SECONDS = 24 * HOUR  # shows bursts that come only every few hours
ROLLOUT_SECONDS = 15 * MINUTE  # a warm-up that takes longer is trouble, whatever set it off
HOTFIX_SECONDS = 5 * MINUTE  # old trouble that outlasts a release by more was not ended by it
MAX_WARM_UP_SLOWDOWN = 5  # cold caches and compilers cost about this much
SAME_LEVEL = 1.5  # a level within this factor of an earlier one is no worse and no lower
LOAD_FACTOR = 1.5  # CPU and pools may grow this much faster than the traffic
SATURATED = 0.9  # of a CPU or a pool: above this, load is no excuse

# Attribution
VICTIM_FACTOR = 0.15  # what is left of a symptom that something else explains
CALLER_CREDIT = 0.5  # an origin gains this share of the worst symptom that it explains
NOT_FELT_FACTOR = 0.6  # a symptom that no caller felt is less likely the one asked about
MIRROR_FACTOR = 0.5  # either of the two may be the proxy
INDIRECT_FACTOR = 0.25  # the fault usually lies in front of a service that gets no requests
ENDED_EARLIER_FACTOR = 0.5  # it was over before the time asked about
FAR_ONSET_FACTOR = 0.6  # it began long before or after that time
RUNNER_UP_FACTOR = 0.75  # what rivals keep where a rule gives a lead, but no clear one
NOTABLE = 0.25  # of the heaviest: anything lighter takes no part in the reasoning
MIN_SCORE = 0.06  # a suspect below this is not worth a reader's time

# Confidence
SURE = 1.0  # the severity for `high`: about five times the latency, or two signals
CLEAR_LEAD = 1.5  # over the runner-up, for `high`
LEAD = 1.2  # the same for `medium`; closer scores are a tie

# Triggers
TRIGGER_SECONDS = 30 * MINUTE  # new code takes a while to roll out and to fill a pool or a heap
SUDDEN_TRIGGER_SECONDS = 10 * MINUTE  # lost capacity is felt at once
RAN_WELL_SECONDS = 5 * MINUTE  # after this long, a release yields to a change at the onset
