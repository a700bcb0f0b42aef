package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/ports"
)

// Sources finds named sources that are not current, and private ranges that a ban or a deny leaves nobody.
func Sources(ctx context.Context, berth *client.Client) (findings []Finding, skipped []string) {
	sources, err := berth.Sources(ctx)
	for _, s := range sources {
		const fix = "mend where it comes from, or its definition; berth sources shows the latest try"
		switch trouble := s.Trouble(time.Now()); {
		case trouble == "":
		case s.Status.Refreshed.IsZero():
			findings = append(findings, Finding{Warning, "source_without_value", fmt.Sprintf("source %q (%s) has never had a value, so it has nobody: %s", s.Name, s.Origin(), trouble), fix})
		default:
			findings = append(findings, Finding{Warning, "source_stale", fmt.Sprintf("source %q (%s) is stale, and keeps its value of %s: %s", s.Name, s.Origin(), s.Status.Refreshed.Format(time.RFC3339), trouble), fix})
		}
	}
	if err == nil {
		var more []Finding
		more, err = shutOut(ctx, berth, sources)
		findings = append(findings, more...)
	}
	if err != nil {
		skipped = []string{fmt.Sprintf("the named sources: %v", err)}
	}
	return findings, skipped
}

func shutOut(ctx context.Context, berth *client.Client, sources []api.NamedSource) (findings []Finding, err error) {
	ranges, err := berth.Ranges(ctx)
	if err != nil {
		return nil, err
	}
	bans, err := berth.Bans(ctx)
	if err != nil {
		return nil, err
	}
	ranges = slices.DeleteFunc(ranges, func(r api.Range) bool {
		return len(r.Allow) == 0 || slices.Contains(r.Allow, api.AnySource) || len(r.Deny)+len(bans) == 0
	})
	named := api.NamedSources{}
	for _, s := range sources {
		inRange := slices.ContainsFunc(ranges, func(r api.Range) bool { return slices.Contains(r.SourceNames(), s.Name) })
		if inRange || len(ranges) > 0 && slices.ContainsFunc(bans, func(b api.Ban) bool { return b.Source == s.Name }) {
			if named[s.Name], err = berth.Source(ctx, s.Name); err != nil {
				return nil, err
			}
		}
	}
	for _, r := range ranges {
		what := ""
		if i := slices.IndexFunc(bans, func(b api.Ban) bool { return ports.BanShutsOut(b, r, named) }); i >= 0 {
			what = "ban " + bans[i].Name
		} else if ports.ShutsOut(r.Deny, r, named) {
			what = "its deny"
		}
		if what != "" {
			findings = append(findings, Finding{Warning, "sources_all_banned", fmt.Sprintf("range %q is open only to %s, and %s shuts all of them out", r.Name, r.Audience(), what),
				"spare them with exempt: in the range, or remove the ban"})
		}
	}
	return findings, nil
}
