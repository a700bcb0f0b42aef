package adapter

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/platform/reconcile"
)

// keepReservations reserves the static numbers that jobs need on every node, which puts them
// back after a restore or a revert, and frees those that jobs have given up.
func (p *pass) keepReservations(ctx context.Context) error {
	held, err := reservationsOf(ctx, p.Berth, nomad.NamePrefix, api.Labels{clusterLabel: p.Cluster})
	if err != nil {
		return err
	}
	if err := p.refreshJobs(ctx); err != nil {
		return wrapNomadError(err)
	}
	uses := map[use]reservedPort{}
	for _, a := range p.allocations {
		maps.Copy(uses, a.Job.uses(p.ranges))
	}
	for _, j := range p.jobs {
		maps.Copy(uses, j.uses(p.ranges))
	}
	p.unreserved = map[jobKey][]string{}
	for _, r := range held {
		l, used := uses[useOf(r)]
		delete(uses, useOf(r))
		if len(p.regions) > 1 {
			l.only = l.only.Or(r.Only) // a job of the same name in another region has it too
		}
		var err error
		switch {
		case used && (!isSubmitted(r) || !r.Only.Equal(l.only)) && p.jobs[jobOf(r.Labels)].hasStatic(r.HostPort):
			r.Only = l.only
			err = p.markSubmitted(ctx, r)
		case !used && isDue(r) && p.givenUp(ctx, r):
			err = p.free(ctx, r)
		}
		if err := p.reportRefusal(useOf(r), err); err != nil {
			return err
		}
	}
	for _, u := range slices.SortedFunc(maps.Keys(uses), func(a, b use) int { return cmp.Compare(a.number, b.number) }) {
		if err := p.reportRefusal(u, p.markSubmitted(ctx, uses[u].request(p.Cluster, u.job, 0))); err != nil {
			return err
		}
	}
	return nil
}

func isSubmitted(r api.Reservation) bool { return r.Labels[submittedLabel] == submittedSeen }

// isDue reports whether Nomad should have a reservation's job by now.
func isDue(r api.Reservation) bool {
	return isSubmitted(r) || r.Labels[submittedLabel] == submittedSoon && time.Since(r.Created) > callTimeout
}

func (p *pass) markSubmitted(ctx context.Context, r api.Reservation) error {
	r.Range, r.Labels = "", maps.Clone(r.Labels)
	r.Labels[submittedLabel] = submittedSeen
	_, err := p.Berth.Reserve(ctx, r)
	return err
}

// use says that a job has a number.
type use struct {
	job    jobKey
	number api.HostPort
}

func useOf(r api.Reservation) use { return use{jobOf(r.Labels), r.HostPort} }

// uses returns the reserved numbers that a job has as static ports.
func (j *job) uses(ranges []api.Range) map[use]reservedPort {
	all := map[use]reservedPort{}
	for _, g := range j.TaskGroups {
		for _, l := range j.reservedPorts(g, j.planGroup(g, ranges)) {
			u := use{j.key(), api.HostPort(l.Have.Static)}
			if other, shared := all[u]; shared {
				l.only = other.only.Or(l.only)
			}
			if u.number != 0 {
				all[u] = l
			}
		}
	}
	return all
}

// reportRefusal turns a refusal into a problem of the job.
func (p *pass) reportRefusal(u use, err error) error {
	switch {
	case api.CodeOf(err) == api.CodeForbidden:
		p.problems.Addf(u.job, "its reservation of %d will not be freed: %v; %s", u.number, err, sameToken)
	case reconcile.Refused(err):
		// The next pass puts it on the job's claims, where doctor finds it.
		text := fmt.Sprintf("its port %d cannot be reserved: %v", u.number, err)
		p.unreserved[u.job] = append(p.unreserved[u.job], text)
		p.problems.Addf(u.job, "%s", text)
	default:
		return err
	}
	return nil
}

// hasStatic is false for a nil job.
func (j *job) hasStatic(number api.HostPort) bool {
	if j == nil {
		return false
	}
	for _, g := range j.TaskGroups {
		for _, n := range g.Networks {
			for _, declared := range n.ReservedPorts {
				if declared.Value == int(number) {
					return true
				}
			}
		}
	}
	return false
}

// givenUp reports whether every region says that the job is gone, or has no
// such port. A reservation does not say where its job was submitted.
func (p *pass) givenUp(ctx context.Context, r api.Reservation) bool {
	if len(p.unread) > 0 {
		return false
	}
	for _, region := range p.regions {
		j, err := p.Nomad.job(ctx, region, jobOf(r.Labels))
		if err != nil {
			p.problems.Retryf(jobOf(r.Labels), "its number %d stays reserved: %v", r.HostPort, err)
		}
		if err != nil || j.hasStatic(r.HostPort) {
			return false
		}
	}
	return true
}

// free looks once more, since a rewrite may have taken the reservation up again meanwhile.
func (p *pass) free(ctx context.Context, r api.Reservation) error {
	now, err := reservationsOf(ctx, p.Berth, r.Name, r.Labels)
	if err != nil || !slices.ContainsFunc(now, func(o api.Reservation) bool { return o.Name == r.Name }) {
		return err
	}
	if err = p.Berth.Unreserve(ctx, r.Name); err == nil {
		p.Log.Info("freed a number that its job has given up", "job", r.Labels[jobLabel], "namespace", r.Labels[namespaceLabel], "port", r.HostPort)
	}
	return err
}
