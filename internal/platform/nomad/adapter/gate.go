package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/discovery/traefik"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/wait"
)

// Gate stops a job that its callers could not reach, before it replaces one that they can.
type Gate struct {
	Berth   *client.Client
	Cluster string
	// Region is that of a job which names none. It may be empty.
	Region string
}

// unreachable is a refusal for no fault of the job.
type unreachable struct{ error }

// Check refuses a job whose ports could not be opened now. It returns warnings for one that can do without Berth.
func (g Gate) Check(ctx context.Context, j *Job, ranges []api.Range) ([]string, error) {
	if !j.view.concernsBerth() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, berthTimeout)
	defer cancel()
	return g.judge(ctx, &j.view, ranges, g.trouble(ctx, &j.view))
}

// judge is Check after a first look at Berth. Until ctx ends, it waits for a part that is restarting.
func (g Gate) judge(ctx context.Context, j *job, ranges []api.Range, trouble error) ([]string, error) {
	if j.Stop {
		return nil, nil
	}
	if trouble != nil {
		what := j.whatNeedsClaim(ranges)
		if what == "" {
			return []string{fmt.Sprintf("this job's ports are open to their sources, but Berth cannot publish them now: %v", trouble)}, nil
		}
		for trouble != nil && wait.For(ctx, 250*time.Millisecond) {
			if again := g.trouble(ctx, j); again == nil || ctx.Err() == nil {
				trouble = again
			}
		}
		if trouble != nil {
			return nil, unreachable{fmt.Errorf("%s could not be reached, so the job is not submitted; try again once this is mended: %w", what, trouble)}
		}
	}
	return nil, g.checkOwnSources(ctx, j, ranges)
}

// trouble says why the ports of a new allocation would not be opened, or is nil.
func (g Gate) trouble(ctx context.Context, j *job) error {
	all, err := g.Berth.Adapters(ctx)
	if err != nil {
		return fmt.Errorf("Berth's servers cannot be used: %w", err) //nolint:staticcheck // a name
	}
	own, general := adapterName(g.Cluster, cmp.Or(j.Region, g.Region)), adapterName(g.Cluster, "")
	// Unless one is named for the job's region, any of the cluster's may be the one that follows it.
	named := own != general && slices.ContainsFunc(all, func(a api.Adapter) bool { return a.Name == own })
	err = errors.New("sync does not run; start berth nomad serve, or berth nomad sync")
	for _, a := range all {
		if a.Name != own && a.Name != general && (named || !strings.HasPrefix(a.Name, general+".")) {
			continue
		}
		if a.Trouble() == "" {
			return nil
		}
		err = fmt.Errorf("sync (adapter %s) %s", a.Name, a.Trouble())
	}
	return err
}

// checkOwnSources refuses a port that would stay closed to some of the sources that it asks for.
func (g Gate) checkOwnSources(ctx context.Context, j *job, ranges []api.Range) error {
	for _, tg := range j.TaskGroups {
		for _, p := range j.planGroup(tg, ranges).Ports() {
			if len(p.Options.Allow) == 0 || p.Err != nil {
				continue
			}
			in := ports.Ranges{p.Range}
			if p.Range.Name == "" {
				in = nomad.DynamicRanges(ranges)
			}
			sources, err := g.Berth.SourcesNamed(ctx, ports.NamesToCheck(p.Options.Allow, in))
			for _, r := range in {
				err = cmp.Or(err, ports.CheckAllow(p.Options, ports.Ranges{r}, sources))
			}
			if err != nil {
				return fmt.Errorf("group %q: port %q: %w", tg.Name, p.Have.Label, err)
			}
		}
	}
	return nil
}

// concernsBerth reports whether the job has anything that Berth could change, refuse or route.
func (j *job) concernsBerth() bool {
	return slices.ContainsFunc(j.TaskGroups, func(g group) bool {
		plan := j.planGroup(g, nil)
		return len(plan.Ports())+len(plan.Refusals)+len(plan.Warnings)+len(g.otherPorts()) > 0 || g.routedService() != nil
	})
}

// whatNeedsClaim names something of the job that some caller reaches only once sync has claimed it, or returns "".
func (j *job) whatNeedsClaim(ranges []api.Range) string {
	for _, g := range j.TaskGroups {
		for _, p := range j.planGroup(g, ranges).Ports() {
			if p.NeedsClaim(ranges) {
				return fmt.Sprintf("group %q: port %q", g.Name, p.Have.Label)
			}
		}
		for _, p := range g.otherPorts() {
			if (&nomad.PortPlan{Want: p}).NeedsClaim(ranges) {
				return fmt.Sprintf("group %q: port %q", g.Name, p.Label)
			}
		}
		if s := g.routedService(); s != nil {
			return fmt.Sprintf("group %q: service %q, which has Traefik's tags,", g.Name, s.Name)
		}
	}
	return ""
}

// otherPorts returns those that no rewrite moves: the tasks' own, and those that Nomad adds for gateways.
func (g group) otherPorts() (all []nomad.Port) {
	for _, t := range g.Tasks {
		for _, n := range t.Resources.Networks {
			all = append(all, n.rulesInput()...)
		}
	}
	for _, s := range g.Services {
		if s.Connect.Gateway != nil {
			all = append(all, nomad.Port{Label: s.Name})
		}
	}
	return all
}

// routedService returns a service to which a Traefik that asks Berth sends its callers, or nil.
func (g group) routedService() *service {
	services := slices.Clone(g.Services)
	for _, t := range g.Tasks {
		services = append(services, t.Services...)
	}
	for _, s := range services {
		for _, tag := range slices.Concat(s.Tags, s.CanaryTags) {
			key, value, _ := strings.Cut(tag, "=")
			if on, _ := strconv.ParseBool(strings.TrimSpace(value)); on && strings.EqualFold(strings.TrimSpace(key), traefik.EnableLabel) {
				return &s
			}
		}
	}
	return nil
}
