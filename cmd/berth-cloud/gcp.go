package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	compute "google.golang.org/api/compute/v1"
	"google.golang.org/api/googleapi"
	"google.golang.org/api/option"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall/export"
	"github.com/berth/berth/internal/platform/cloud/adapter"
	"github.com/berth/berth/internal/wait"
)

func gcpCommand(o *options) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "gcp --project ID --network NAME --target-tag TAG --cluster NAME",
		Short:   "Keep firewall rules of a Google Cloud network",
		Example: "  berth-cloud gcp --project games --network default --target-tag berth-node --cluster prod --dry-run",
		Args:    cobra.NoArgs,
	}
	var n network
	cmd.Flags().StringVar(&n.project, "project", "", "`ID` of the project that has the network")
	cmd.Flags().StringVar(&n.name, "network", "", "`NAME` of the VPC network")
	cmd.Flags().StringSliceVar(&n.tags, "target-tag", nil, "a network `TAG` of the nodes; repeatable")
	endpoint := cmd.Flags().String("endpoint", "", "`URL` of the Compute Engine API, up to /compute/v1/ (default Google's)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// Without a tag, a rule is for every instance. A project's rules share their names, so the mark has no default.
		if n.project == "" || n.name == "" || len(n.tags) == 0 || slices.Contains(n.tags, "") || !cmd.Flags().Changed("cluster") {
			return errors.New("give --project, --network, --target-tag and --cluster")
		}
		if strings.Contains(n.project+n.name, "/") {
			return errors.New("--project and --network take names, not URLs; for a shared network, give the project that has it")
		}
		return o.run(cmd, func(ctx context.Context, mark adapter.Mark) (cfg adapter.Config, err error) {
			settings := []option.ClientOption{option.WithScopes(compute.ComputeScope)}
			if *endpoint != "" {
				settings = append(settings, option.WithEndpoint(strings.TrimSuffix(*endpoint, "/")+"/"))
			}
			n.mark, n.tags = mark, slices.Compact(slices.Sorted(slices.Values(n.tags)))
			if n.compute, err = compute.NewService(ctx, settings...); err != nil {
				err = fmt.Errorf("finding Google's credentials, as in GOOGLE_APPLICATION_CREDENTIALS: %w", err)
			}
			return adapter.Config{
				Cloud: api.GCP, Firewall: &n, Name: fmt.Sprintf("gcp.%s.%s", strings.ReplaceAll(n.project, ":", "."), mark),
				Title: fmt.Sprintf("Google's firewall of network %s/%s", n.project, n.name), NoteName: "the disabled rule " + n.prefix() + noteRule,
			}, err
		})
	}
	return cmd
}

// noteRule is the name, after the prefix, of a disabled rule whose description is the note. Rules have no labels.
const noteRule = "note"

// network is an [adapter.Firewall]. A rule's name has the mark, since nobody can change that.
type network struct {
	compute       *compute.Service
	project, name string
	// tags are in order.
	tags []string
	mark adapter.Mark
	// own has the marked rules of the last listing, by their whole names.
	own map[string]*compute.Firewall
}

func (n *network) prefix() string { return "berth-" + string(n.mark) + "--" }

func (n *network) has(f *compute.Firewall) bool { return path.Base(f.Network) == n.name }

func (n *network) Read(ctx context.Context) (adapter.Listing, error) {
	var all []*compute.Firewall
	err := n.compute.Firewalls.List(n.project).Pages(ctx, func(page *compute.FirewallList) error {
		all = append(all, page.Items...)
		return nil
	})
	if err != nil {
		return adapter.Listing{}, gcpError(err)
	}
	return n.listing(all), nil
}

func (n *network) Put(ctx context.Context, rules []export.CloudRule) error {
	return each(rules, func(r export.CloudRule) error { return n.put(ctx, n.render(r)) })
}

func (n *network) Remove(ctx context.Context, names []string) error {
	return each(names, func(name string) error { return n.remove(ctx, n.prefix()+name) })
}

func (n *network) SetNote(ctx context.Context, text string) error {
	// It would open nothing even if somebody enabled it: the source is reserved for documentation.
	f := n.render(export.CloudRule{Name: noteRule, Flows: export.Flows{Protocol: api.TCP, Ports: api.Spans{{First: 9, Last: 9}}}})
	f.Description, f.SourceRanges, f.Disabled = text, []string{"192.0.2.0/32"}, true
	return n.put(ctx, f)
}

// each makes several writes side by side, since one takes seconds.
func each[T any](items []T, write func(T) error) error {
	const atOnce = 8
	var writes errgroup.Group
	writes.SetLimit(atOnce)
	for _, item := range items {
		writes.Go(func() error { return write(item) })
	}
	return writes.Wait()
}

func (n *network) put(ctx context.Context, f *compute.Firewall) error {
	old := n.own[f.Name]
	if old != nil && n.has(old) && old.Direction == f.Direction && len(old.Denied) == 0 {
		f.LogConfig = old.LogConfig // logging is the operator's choice
		op, err := n.compute.Firewalls.Update(n.project, f.Name, f).Context(ctx).Do()
		return n.await(ctx, op, err)
	}
	// No update changes a rule's network, direction or action.
	if old != nil {
		if err := n.remove(ctx, f.Name); err != nil {
			return err
		}
	}
	op, err := n.compute.Firewalls.Insert(n.project, f).Context(ctx).Do()
	return n.await(ctx, op, err)
}

func (n *network) remove(ctx context.Context, name string) error {
	op, err := n.compute.Firewalls.Delete(n.project, name).Context(ctx).Do()
	return n.await(ctx, op, err)
}

// await returns the outcome of an operation. Google's wait may return early, and
// one that fails says nothing of the operation, so it is repeated.
func (n *network) await(ctx context.Context, op *compute.Operation, err error) error {
	if err != nil {
		return gcpError(err)
	}
	const mostFailures = 6 // in a row
	for tries, failures := 0, 0; op.Status != "DONE"; tries++ {
		if failures == mostFailures || tries > 0 && !wait.For(ctx, wait.Backoff(tries, 25*time.Millisecond, 5*time.Second)) {
			// Whatever the cause, this is no refusal: the operation may yet succeed.
			return errors.New(fmt.Sprint("cannot tell whether an operation has ended: ", cmp.Or(gcpError(err), ctx.Err())))
		}
		var later *compute.Operation
		if later, err = n.compute.GlobalOperations.Wait(n.project, op.Name).Context(ctx).Do(); err == nil {
			op, failures = later, 0
		} else {
			failures++
		}
	}
	if op.Error == nil || len(op.Error.Errors) == 0 {
		return nil
	}
	first := op.Error.Errors[0]
	return classify(int(op.HttpErrorStatusCode), first.Code, first.Message)
}

func gcpError(err error) error {
	answer, answered := errors.AsType[*googleapi.Error](err)
	if !answered {
		return err
	}
	reason := http.StatusText(answer.Code)
	if len(answer.Errors) > 0 {
		reason = answer.Errors[0].Reason
	}
	return classify(answer.Code, reason, answer.Message)
}

// classify tells a refusal from what may pass. A call writes its reason as
// rateLimitExceeded, and an operation as RATE_LIMIT_EXCEEDED. Throttling has the status 403 too.
func classify(status int, reason, message string) error {
	err, word := fmt.Errorf("%s: %s", reason, message), strings.ToLower(strings.ReplaceAll(reason, "_", ""))
	passes := strings.Contains(word, "ratelimit") || strings.Contains(word, "rateexceeded") || word == "resourcenotready"
	if word == "quotaexceeded" {
		return adapter.PastQuota(err)
	}
	if !passes && slices.Contains([]int{http.StatusBadRequest, http.StatusForbidden, http.StatusPreconditionFailed}, status) {
		return adapter.Refusal{Err: err}
	}
	return err
}
