package agent

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// limitFullFor is how long a range's limits count as full after a caller last got past them.
const limitFullFor = time.Minute

func bothProtocols(numbers api.Spans) api.PortSet { return api.PortSet{TCP: numbers, UDP: numbers} }

// readHealth reads the kernel's counters and notes.
func (r *reporter) readHealth() {
	health, _ := r.kernel.Health() // a missing table is reported as the Problem, or about to be repaired
	for name, count := range health.Unlimited {
		if count > 0 && count != r.health.Unlimited[name] {
			r.fullAt[name] = time.Now()
		}
	}
	maps.DeleteFunc(r.fullAt, func(_ string, at time.Time) bool { return time.Since(at) > limitFullFor })
	r.health = health
}

// notices returns what the servers cannot work out from the ranges and claims. The caller holds r.mu.
func (r *reporter) notices() (all []api.Notice) {
	add := func(cause api.Cause, ports api.PortSet, format string, args ...any) {
		var err error
		if len(ports.TCP)+len(ports.UDP) > 0 {
			all = append(all, api.Notice{Cause: cause, Ports: ports, Text: fmt.Sprintf(format, args...)}.Shortened())
			err = errors.New(all[len(all)-1].Text)
		}
		// The first three are in the log already. The last holds for a moment whenever Docker stops.
		if cause != api.CauseMachinery && cause != api.CauseCutOff && cause != api.CauseTableUnknown && cause != api.CauseOtherPortsLate {
			r.warn(strings.ReplaceAll(string(cause), "_", " "), err)
		}
	}
	var machinery, full api.Spans
	var names []string
	for _, l := range r.lockout.spared() {
		machinery, names = append(machinery, single(l.Port)...), append(names, l.String())
	}
	fullRanges := slices.Sorted(maps.Keys(r.fullAt))
	for _, name := range fullRanges {
		full = union(full, r.lockout.ranges[name].Ports)
	}
	var lost api.PortSet
	var losses []string
	for _, loss := range r.health.Losses {
		lost, losses = bothProtocols(union(lost.TCP, loss.Ports)), append(losses, loss.Text)
	}
	add(api.CauseOpenedByHand, bothProtocols(r.health.Opened), "an operator has opened %s to anyone, with berth firewall open", r.health.Opened)
	add(api.CauseCutOff, bothProtocols(r.lockout.CutOff), "closing %s cuts the agent off from its servers, so that stays open to anyone", r.lockout.CutOff)
	if r.known.Inherited {
		add(api.CauseTableUnknown, bothProtocols(api.Spans{{First: 1, Last: api.MaxPort}}), "the agent has no record of the kernel's table, and leaves it alone. Once the node thaws or is recovered, the table's ports close until they are claimed again, and the bans that the agent cannot name are lifted; berth firewall show lists both")
	}
	if names := r.known.Frozen.SourceNames(); names != "" {
		add(api.CauseKeptSources, bothProtocols(api.Spans{{First: 1, Last: api.MaxPort}}), "the agent keeps its own value of sources that the servers have lost, or have an older value of: %s; that ends once berth apply has defined them, and a refresh has worked", names)
	}
	if gap := findOtherPortsGap(r.Containers, r.health.DockerGap); gap != "" && r.rules != nil && r.rules.Other() != nil {
		add(api.CauseOtherPortsLate, bothProtocols(api.Spans{{First: 1, Last: api.MaxPort}}), "%s", gap)
	}
	add(api.CauseKernelLacks, lost, "%s", strings.Join(losses, "; "))
	add(api.CauseForwardStopped, r.health.Stopped, "callers are let in at %s, but not forwarded: something else on the host drops them, keeps them from connection tracking, or does not route them", r.health.Stopped)
	closed, reason := r.unseenPods()
	add(api.CausePodsUnseen, bothProtocols(closed), "%s", reason)
	add(api.CauseLimitFull, bothProtocols(full), "range %s has more callers than perSource can count, so new ones get in without a limit", strings.Join(fullRanges, ", "))
	add(api.CauseMachinery, bothProtocols(union(machinery)), "the host's own machinery listens in a range, and is not filtered: %s", strings.Join(names, ", "))
	return all
}
