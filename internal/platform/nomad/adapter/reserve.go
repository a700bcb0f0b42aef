package adapter

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/yamldoc"
)

// sameToken is the advice when a reservation is another token's.
const sameToken = "give all `berth nomad` commands the same adapter token"

// berthTimeout is how long a job's submitter is kept waiting for Berth.
const berthTimeout = 5 * time.Second

// reservedPort is a port that needs a reserved number.
type reservedPort struct {
	*nomad.PortPlan
	group string
	// only says on which nodes its group may run.
	only api.Constraints
}

func (l reservedPort) place() string { return l.group + "/" + l.Have.Label }

// namePrefix starts the names of a job's reservations.
func (k jobKey) namePrefix() string { return nomad.NamePrefix + nomad.Shorten(k.id, 100) + "." }

// request returns a reservation whose name follows from what is asked, so that
// two rewrites at once get one number. Attempt tells apart those that follow
// when a job has put the first to another use.
func (l reservedPort) request(cluster string, key jobKey, attempt int) api.Reservation {
	labels := key.labels(cluster)
	labels[portLabel] = l.place()
	name := key.namePrefix() + nomad.PortName(l.Have.Label) + "." + nomad.Digest(cluster, key.namespace, key.id, l.place(), l.Range.Name, l.Want.Static, attempt)
	return api.Reservation{Name: name, Range: l.Range.Name, HostPort: api.HostPort(l.Want.Static), Labels: labels, Only: l.only}
}

func (j *job) reservedPorts(g group, plan *nomad.GroupPlan) (all []reservedPort) {
	for _, p := range plan.Ports() {
		if p.Method == nomad.ByReservation && p.Err == nil {
			all = append(all, reservedPort{p, g.Name, j.rulesInput().Only(g.rulesInput())})
		}
	}
	return all
}

// reservationsOf lists those that have the labels, and the text in their names.
func reservationsOf(ctx context.Context, berth *client.Client, text string, labels api.Labels) ([]api.Reservation, error) {
	all, err := berth.SearchReservations(ctx, text)
	return slices.DeleteFunc(all, func(r api.Reservation) bool { return !r.Labels.Matches(labels) }), err
}

// need is a reservation that a job needs.
type need struct {
	// old is zero unless the job has it already.
	want, old api.Reservation
	// ports get its number. Those of several groups may share one.
	ports []reservedPort
}

func (n need) give(number api.HostPort) {
	for _, l := range n.ports {
		l.Want.Static = int(number)
	}
}

// reserve gives each reserved port its number. If one cannot have it, none is left reserved.
func (r Rewriter) reserve(ctx context.Context, j *job, plans []*nomad.GroupPlan, report *Report) error {
	var ports []reservedPort
	for i, g := range j.TaskGroups {
		ports = append(ports, j.reservedPorts(g, plans[i])...)
	}
	if len(ports) == 0 {
		return nil
	}
	// Fixed numbers go first, so that Berth does not choose one of them for another port.
	slices.SortStableFunc(ports, func(a, b reservedPort) int { return min(b.Want.Static, 1) - min(a.Want.Static, 1) })
	held, err := reservationsOf(ctx, r.Berth, j.key().namePrefix(), j.key().labels(r.Cluster))
	if err != nil {
		return ports[0].explain(err)
	}
	needs := r.needs(j.key(), ports, held)
	for _, n := range needs {
		n.give(n.want.HostPort)
	}
	if r.DryRun || r.Submits {
		// Only a job that is submitted later must take the mark off what it has.
		needs = slices.DeleteFunc(needs, func(n need) bool { return n.old.Name != "" && n.old.Only.Equal(n.want.Only) })
	}
	if r.DryRun {
		return r.preview(ctx, needs)
	}
	if len(needs) > 0 && r.authorize != nil {
		if err := r.authorize(); err != nil {
			return err
		}
	}
	for chunk := range slices.Chunk(needs, api.MaxReservations) {
		if err := r.take(ctx, chunk, report); err != nil {
			return errors.Join(err, r.Undo(ctx, *report))
		}
	}
	return nil
}

func (r Rewriter) needs(key jobKey, ports []reservedPort, held []api.Reservation) (needs []need) {
	for _, l := range ports {
		want, old := r.choose(key, l, ports, held)
		if i := slices.IndexFunc(needs, func(n need) bool { return want.HostPort != 0 && n.want.HostPort == want.HostPort }); i >= 0 {
			needs[i].want.Only, needs[i].ports = needs[i].want.Only.Or(l.only), append(needs[i].ports, l)
			continue
		}
		if r.Submits {
			want.Labels[submittedLabel] = submittedSoon
			maps.Copy(want.Labels, old.Labels)
		}
		needs = append(needs, need{want, old, []reservedPort{l}})
	}
	return needs
}

// take makes reservations, or repeats the old ones, in one commit.
func (r Rewriter) take(ctx context.Context, needs []need, report *Report) error {
	if len(needs) == 0 {
		return nil
	}
	wanted := make([]api.Reservation, len(needs))
	for i, n := range needs {
		wanted[i] = n.want
	}
	got, err := r.Berth.ReserveAll(ctx, wanted)
	if err != nil {
		i, _ := yamldoc.FieldIndex(err) // without an index, the first stands for all
		if old := needs[i].old; api.CodeOf(err) == api.CodeForbidden && old.Name != "" {
			report.Warnings = append(report.Warnings, fmt.Sprintf("%d is reserved for this job by token %q; %s", old.HostPort, old.Owner, sameToken))
			return r.take(ctx, slices.Delete(needs, i, i+1), report)
		}
		return needs[i].ports[0].explain(err)
	}
	for i, n := range needs {
		if n.give(got[i].HostPort); n.old.Name == "" {
			report.made = append(report.made, got[i])
		} else {
			report.changed = append(report.changed, n.old)
		}
	}
	return nil
}

// preview gives the numbers that take would, and changes nothing.
func (r Rewriter) preview(ctx context.Context, needs []need) error {
	var given []api.Span
	for _, n := range needs {
		got, err := r.Berth.PreviewReservation(ctx, n.want, api.MergeSpans(given...))
		if err != nil {
			return n.ports[0].explain(err)
		}
		n.give(got.HostPort)
		given = append(given, api.Span{First: got.HostPort, Last: got.HostPort})
	}
	return nil
}

// choose returns the request for a port, and the job's reservation that it repeats, if any.
func (r Rewriter) choose(key jobKey, l reservedPort, ports []reservedPort, held []api.Reservation) (req, old api.Reservation) {
	for _, h := range held {
		fits := int(h.HostPort) == l.Want.Static
		if l.Want.Static == 0 {
			fits = h.Labels[portLabel] == l.place() && l.Range.Ports.Contains(h.HostPort) &&
				!slices.ContainsFunc(ports, func(o reservedPort) bool { return o.Want.Static == int(h.HostPort) })
		}
		if fits && (old.Name == "" || h.Created.After(old.Created)) {
			old = h
		}
	}
	for attempt := 0; ; attempt++ {
		req = l.request(r.Cluster, key, attempt)
		if old.Name != "" {
			req.Name, req.HostPort, req.Range = old.Name, old.HostPort, ""
			return req, old
		}
		if !slices.ContainsFunc(held, func(h api.Reservation) bool { return h.Name == req.Name }) {
			return req, old
		}
	}
}

func (l reservedPort) explain(err error) error {
	why := "that takes Berth's server"
	switch api.CodeOf(err) {
	case api.CodeForbidden, api.CodeUnauthenticated:
		why = "that takes the adapter token of `berth nomad sync`"
	case api.CodePortTaken, api.CodeRangeExhausted, api.CodeRangeUnknown, api.CodeInvalid:
		why = "the server refuses"
	}
	return fmt.Errorf("group %q: port %q needs a number of range %q reserved on every node, and %s: %w", l.group, l.Have.Label, l.Range.Name, why, err)
}

// Undo takes back what a rewrite did to the reservations, after its job was refused.
func (r Rewriter) Undo(ctx context.Context, report Report) error {
	if len(report.made)+len(report.changed) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), berthTimeout)
	defer cancel()
	held, err := r.Berth.SearchReservations(ctx, jobOf(slices.Concat(report.made, report.changed)[0].Labels).namePrefix())
	for _, res := range held {
		isIt := func(o api.Reservation) bool { return o.Name == res.Name }
		if i := slices.IndexFunc(report.changed, isIt); i >= 0 {
			_, failure := r.Berth.Reserve(ctx, report.changed[i])
			err = errors.Join(err, failure)
		} else if slices.ContainsFunc(report.made, isIt) && !isSubmitted(res) { // or Nomad has the same job from somebody else
			err = errors.Join(err, r.Berth.Unreserve(ctx, res.Name))
		}
	}
	if err != nil {
		return fmt.Errorf("the job's numbers may still be reserved; see berth reservations: %w", err)
	}
	return nil
}
