package adapter

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/reconcile"
)

// DefaultPoll is the longest time between two passes.
const DefaultPoll = 5 * time.Second

// Config says what an Adapter follows.
type Config struct {
	Berth *client.Client
	Nomad *Cluster
	// Consul, unless it is nil, is asked for the checks of the services that Nomad registers there.
	Consul *consulapi.Client
	// Cluster tells this Nomad's claims and reservations from those of others in the same Berth.
	Cluster string
	Poll    time.Duration
	Log     *slog.Logger
}

// Adapter keeps the claims of one region's allocations. It has no state that
// matters: each pass compares Nomad with Berth.
type Adapter struct {
	Config
	// allocations and jobs are as last fetched, and are fetched again when their index moves.
	allocations map[string]*allocation
	jobs        map[jobKey]*job
	logged      *reconcile.Problems[jobKey]
	// unreserved says, by job, which numbers the last pass could not reserve.
	unreserved map[jobKey][]string
	// followsChecks is set if the last pass met a check, whose result may change with no event.
	followsChecks bool
}

// New returns an adapter that does nothing until it is run.
func New(cfg Config) *Adapter {
	cfg.Cluster, cfg.Poll = cmp.Or(cfg.Cluster, DefaultCluster), cmp.Or(cfg.Poll, DefaultPoll)
	return &Adapter{Config: cfg}
}

// Run follows Nomad until ctx ends, and leaves the claims as they are. It fails
// only if Berth refuses its token from the start.
func (a *Adapter) Run(ctx context.Context) error {
	name := adapterName(a.Cluster, a.Nomad.region)
	return reconcile.Loop{System: "Nomad", Name: name, Berth: a.Berth, Poll: a.Poll, Vouches: true, Pass: a.Sync, Hurry: a.nextCheck, Events: a.Nomad.events, Log: a.Log}.Run(ctx)
}

func (a *Adapter) nextCheck() time.Duration {
	if a.followsChecks {
		return checkInterval
	}
	return 0
}

// Sync makes one pass. Settled is false if another is due even without an event.
func (a *Adapter) Sync(ctx context.Context) (settled bool, err error) {
	p := &pass{Adapter: a, problems: &reconcile.Problems[jobKey]{}}
	if err := p.read(ctx); err != nil {
		return false, err
	}
	if err = p.keepClaims(ctx); err == nil {
		err = p.keepReservations(ctx)
	}
	for job, text := range p.problems.NewSince(a.logged) {
		a.Log.Warn("a job needs attention", "job", job.id, "namespace", job.namespace, "problem", text)
	}
	a.logged, err = p.problems, cmp.Or(err, p.behind, p.checkAgents())
	return err == nil && p.problems.Settled(), err
}

func wrapNomadError(err error) error {
	if err != nil {
		return fmt.Errorf("asking Nomad: %w", err)
	}
	return nil
}

// ownRegion returns the region to follow. Among several it does not guess,
// since one region's list would look like the end of another's allocations.
func (a *Adapter) ownRegion(regions []string) (string, error) {
	if a.Nomad.region == "" && len(regions) > 1 {
		return "", fmt.Errorf("it has the regions %s; run one sync for each, with --region", strings.Join(regions, ", "))
	}
	return cmp.Or(a.Nomad.region, regions[0]), nil
}

// refreshAllocations fetches what has changed. An allocation that has claims
// but is not listed is asked for by its ID, since a list leaves out in silence
// what the token may not read.
func (p *pass) refreshAllocations(ctx context.Context) error {
	stubs, err := p.Nomad.allocations(ctx, false)
	if err != nil {
		return err
	}
	fresh, listed := map[string]*allocation{}, map[string]bool{}
	var stale []string
	for _, s := range stubs {
		listed[s.ID] = true
		if known := p.allocations[s.ID]; known != nil && known.ModifyIndex == s.ModifyIndex {
			fresh[s.ID] = known
		} else {
			stale = append(stale, s.ID)
		}
	}
	for id := range p.have {
		if !listed[id] {
			stale = append(stale, id)
		}
	}
	var mu sync.Mutex
	err = reconcile.Each(ctx, slices.Values(stale), func(ctx context.Context, id string) error {
		found, err := p.Nomad.allocation(ctx, id)
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			p.unread[id] = true
			p.behind = fmt.Errorf("some allocations cannot be read; check that NOMAD_TOKEN may read their namespaces: %w", err)
		} else if found != nil {
			fresh[id] = found
		}
		return ctx.Err()
	})
	p.allocations = fresh
	return err
}

// refreshJobs fetches the jobs that have changed, stopped ones too.
func (p *pass) refreshJobs(ctx context.Context) error {
	var stubs []job
	if err := p.Nomad.get(ctx, "/v1/jobs", nomadapi.QueryOptions{Namespace: nomadapi.AllNamespacesNamespace}, &stubs); err != nil {
		return err
	}
	var mu sync.Mutex
	fresh := map[jobKey]*job{}
	stubs = slices.DeleteFunc(stubs, func(j job) bool { return j.ParentID != "" })
	err := reconcile.Each(ctx, slices.Values(stubs), func(ctx context.Context, stub job) (err error) {
		j := p.jobs[stub.key()]
		if j == nil || j.JobModifyIndex != stub.JobModifyIndex {
			j, err = p.Nomad.job(ctx, "", stub.key())
		}
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			p.problems.Retryf(stub.key(), "it cannot be read: %v", err)
		} else if j != nil {
			fresh[stub.key()] = j
		}
		return ctx.Err()
	})
	p.jobs = fresh
	return err
}
