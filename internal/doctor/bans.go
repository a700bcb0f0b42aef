package doctor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/ports"
)

// Bans finds those whose range is gone.
func Bans(ctx context.Context, berth *client.Client) (findings []Finding, skipped []string) {
	ranges, err := berth.Ranges(ctx)
	var byRange map[string]string
	if err == nil {
		byRange, err = bansByRange(ctx, berth)
	}
	if err != nil {
		return nil, []string{fmt.Sprintf("the bans: %v", err)}
	}
	for _, name := range slices.Sorted(maps.Keys(byRange)) {
		if _, exists := ports.Ranges(ranges).Named(name); !exists {
			findings = append(findings, Finding{Warning, "ban_without_range",
				fmt.Sprintf("there is no range %q, so its bans hold nowhere: %s", name, byRange[name]),
				"the next range with its numbers gets them; if there will be none: berth bans remove NAME"})
		}
	}
	return findings, nil
}

// bansByRange names the first few bans of each range that has its own.
func bansByRange(ctx context.Context, berth *client.Client) (map[string]string, error) {
	const shown = 4
	bans, err := berth.Bans(ctx)
	names := map[string][]string{}
	for _, b := range bans {
		if b.Range != "" {
			names[b.Range] = append(names[b.Range], b.Name)
		}
	}
	texts := map[string]string{}
	for name, all := range names {
		if len(all) > shown {
			all = append(all[:shown], fmt.Sprintf("and %d more", len(all)-shown))
		}
		texts[name] = strings.Join(all, ", ")
	}
	return texts, err
}
