package adapter

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/firewall/export"
)

// DryRun prints how the cloud's rules would change, and returns the warnings. It writes nothing, neither to the cloud nor to the servers.
func (a *Adapter) DryRun(ctx context.Context, w io.Writer) (warned []string, err error) {
	d, err := a.askOnce(ctx)
	if err != nil {
		return nil, err
	}
	have, err := a.read(ctx)
	if err != nil {
		return nil, err
	}
	after, p := have, newPlan(a.cfg.Cloud, d.Wanted, have, nil)
	if distrust := a.distrust(d, have, p); distrust != nil {
		warned = append(warned, "this difference would not be applied: "+distrust.Error())
	}
	for next := p.next(); !next.empty(); next = p.next() {
		after = next.appliedTo(after)
		p = newPlan(a.cfg.Cloud, d.Wanted, after, nil)
	}
	if printDifference(w, "-", have.Own, after.Own)+printDifference(w, "+", after.Own, have.Own) == 0 {
		fmt.Fprintf(w, "Nothing would change in %s.\n", a.cfg.Title)
	}
	if a.cfg.Cloud == api.AWS {
		var rules []export.CloudRule
		for _, r := range after.Own {
			rules = append(rules, r.CloudRule)
		}
		warned = append(warned, export.AWSQuota(rules)...)
	}
	return append(warned, warnings(d, a.statusOf(d, after, p))...), nil
}

// askOnce returns what the servers want now.
func (a *Adapter) askOnce(ctx context.Context) (desire, error) {
	// A watch would try for ever.
	if _, err := a.cfg.Berth.Info(ctx); err != nil {
		return desire{}, err
	}
	enough := errors.New("the snapshot has come")
	err := a.cfg.Berth.Watch(ctx, client.WatchOptions{WatchFilter: api.WatchFilter{Access: true}, Trim: trim}, func(e api.Event) error {
		return errors.Join(a.follower.apply(e), enough)
	})
	if !errors.Is(err, enough) {
		return desire{}, err
	}
	return a.follower.desire(), nil
}

// appliedTo returns what a cloud would list after the step.
func (s step) appliedTo(l Listing) Listing {
	own := slices.Clone(s.remove)
	for _, r := range s.put {
		own = append(own, Own{CloudRule: r})
	}
	touched := byName(own)
	l.Own = append(slices.DeleteFunc(slices.Clone(l.Own), func(r Own) bool { return touched[r.Name].Name != "" }), own[len(s.remove):]...)
	return l
}

// printDifference prints what rules have that others lack, a line for each source, and counts the lines.
func printDifference(w io.Writer, sign string, rules, others []Own) (lines int) {
	named := byName(others)
	for _, r := range rules {
		other, label := named[r.Name], r.For.String()
		if !r.Until.IsZero() {
			label += ", until " + api.Until(r.Until)
		}
		if r.Altered {
			fmt.Fprintf(w, "%s rule %s, as somebody has altered it\n", sign, r.Name)
			lines++
			continue
		}
		theirs := api.NewNetworkSet(other.Sources...)
		other.Sources = r.Sources
		onlySourcesDiffer := other.is(r.CloudRule)
		for i, source := range r.Sources {
			if found, _ := theirs.Covering(source); !onlySourcesDiffer || found != source {
				one := r.Flows
				one.Sources = r.Sources[i : i+1]
				fmt.Fprintf(w, "%s %s (%s)\n", sign, one, label)
				lines++
			}
		}
	}
	return lines
}
