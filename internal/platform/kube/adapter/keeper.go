package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/reconcile"
	"github.com/berth/berth/internal/wait"
)

// keepInterval is the pause between the keeper's passes. It polls, because it
// must notice a server that has lost the token with which it could be watched.
const keepInterval = time.Second

// keeper gives Berth the ranges, service policies, settings and tokens that the
// cluster defines, whatever Berth has lost or somebody has changed. The leader runs it.
type keeper struct {
	*Adapter
	admin *client.Client
	// hasCRD is set once this replica has installed its version of the CRD.
	hasCRD bool
	// restored is when ranges that Berth had lost were last put back.
	restored time.Time
	// pruned is the version of the values by which service policies were last pruned.
	pruned string
	// refused names the PortRanges whose specs the last pass did not apply, and the ranges that differ from Agones's.
	refused error
	// usage is as of counted, and nil if Berth did not answer.
	usage   []api.Usage
	counted time.Time
}

func (a *Adapter) newKeeper() *keeper {
	return &keeper{Adapter: a, admin: cmp.Or(a.config.Admin, a.berth)}
}

// Start implements manager.Runnable.
func (k *keeper) Start(ctx context.Context) error {
	last := ""
	pulse := reconcile.Pulse{Berth: k.berth, Name: fmt.Sprintf("kubernetes.%.8s", k.cluster), Within: time.Minute}
	for {
		problem, err := "", k.pass(ctx)
		if err != nil && ctx.Err() == nil {
			problem = err.Error()
		}
		pulse.Beat(ctx, cmp.Or(err, errors.Join(k.refused, k.objectTroubles())))
		if problem != "" && problem != last {
			k.log.Warn("cannot give Berth all the ranges and tokens that the cluster defines", "error", problem)
		}
		last = problem
		if !wait.For(ctx, keepInterval) {
			return nil
		}
	}
}

func (k *keeper) pass(ctx context.Context) error {
	objects, err := k.portRanges(ctx)
	if err != nil {
		return err
	}
	var v *values
	configMap, problems := k.valuesObject(ctx)
	if configMap != nil {
		v, problems = k.readValues(configMap)
	}
	if v != nil {
		objects, problems = k.keepValues(ctx, v, objects)
		problems = errors.Join(problems, k.keepSources(ctx, v)) // before the ranges that name them
	}
	ranges := k.newRangePass(objects, v)
	err = ranges.run(ctx)
	if err == nil {
		problems = errors.Join(problems, ranges.compare(ctx))
	}
	k.refused = errors.Join(ranges.refused(), ranges.differing())
	problems = errors.Join(problems, ranges.report(ctx, err))
	if err != nil {
		return errors.Join(err, problems)
	}
	if v != nil {
		problems = errors.Join(problems, k.keepServices(ctx, v))
	}
	if configMap != nil {
		problems = errors.Join(problems, k.keepSettings(ctx, configMap))
	}
	// The tokens go last, so that no agent meets a server without ranges.
	for _, token := range k.config.Tokens() {
		if _, err := k.admin.PutToken(ctx, token); err != nil {
			problems = errors.Join(problems, fmt.Errorf("token %q: %w", token.Name, err))
		}
	}
	return problems
}

// portRanges lists the PortRanges, after installing their CRD if need be.
func (k *keeper) portRanges(ctx context.Context) ([]*portRange, error) {
	if !k.hasCRD {
		// Without the chart, an admin may prefer to install it.
		if err := k.installCRD(ctx); err != nil && !apierrors.IsForbidden(err) {
			return nil, err
		}
		k.hasCRD = true
	}
	objects, err := k.listPortRanges(ctx)
	if meta.IsNoMatchError(err) || apierrors.IsNotFound(err) {
		k.hasCRD = false
	}
	return objects, err
}
