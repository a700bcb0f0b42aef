package adapter

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
)

// values are the chart's ranges and service policies. They come in a ConfigMap:
// a chart with PortRanges could not upgrade a cluster that lacks the CRD.
type values struct {
	config.File
	// With prune, what they no longer list is removed, and with release it is left to the user.
	prune, release bool
	version        string
}

func (v *values) lists(rangeName string) bool {
	return v != nil && slices.ContainsFunc(v.Ranges, func(r api.Range) bool { return r.Name == rangeName })
}

func fromValues(p *portRange) bool { return p.Labels[valuesLabel] == "true" }

// valuesObject returns the chart's ConfigMap, or nil. A missing one, as during
// an uninstall, is no wish to remove anything.
func (k *keeper) valuesObject(ctx context.Context) (*corev1.ConfigMap, error) {
	if k.config.ConfigMap == "" {
		return nil, nil
	}
	return find(ctx, k.live, types.NamespacedName{Namespace: k.namespace, Name: k.config.ConfigMap}, &corev1.ConfigMap{})
}

func prunes(object *corev1.ConfigMap) bool { return object.Data["prune"] == "true" }

func placeOf(object *corev1.ConfigMap, key string) string {
	return fmt.Sprintf("ConfigMap %s: %s", kclient.ObjectKeyFromObject(object), key)
}

func (k *keeper) warnOfValues(object *corev1.ConfigMap, mistake error) {
	k.events.Eventf(object, nil, corev1.EventTypeWarning, "InvalidValues", "ApplyValues", "%s", noteOf(mistake))
}

// readValues takes no ranges at all for a mistake, such as a forgotten file, and not for a wish to remove them.
func (k *keeper) readValues(object *corev1.ConfigMap) (*values, error) {
	file, err := config.Parse(placeOf(object, "berth.yaml"), []byte(object.Data["berth.yaml"]))
	if err != nil {
		k.warnOfValues(object, err)
		return nil, err
	}
	return &values{File: file, prune: prunes(object) && len(file.Ranges) > 0, release: !prunes(object), version: object.ResourceVersion}, nil
}

// objectName returns a name that Kubernetes accepts for a range's PortRange.
func objectName(rangeName string) string {
	if len(validation.IsDNS1123Subdomain(rangeName)) == 0 {
		return rangeName
	}
	sum := sha256.Sum256([]byte(rangeName))
	return fmt.Sprintf("%.54s-%x", strings.NewReplacer("_", "-", ".", "-").Replace(strings.ToLower(rangeName)), sum[:4])
}

// keepValues makes, changes and deletes the PortRanges of the values, and
// returns all PortRanges as they then are.
func (k *keeper) keepValues(ctx context.Context, v *values, objects []*portRange) ([]*portRange, error) {
	var err error
	for _, r := range v.Ranges {
		i := slices.IndexFunc(objects, func(p *portRange) bool { return p.rangeName() == r.Name })
		object := &portRange{}
		object.SetGroupVersionKind(portRangeKind())
		object.Name, object.Labels = objectName(r.Name), map[string]string{valuesLabel: "true"}
		if i >= 0 {
			*object = *objects[i]
			have, _ := object.wanted() // an invalid one differs
			if sameJSON(have, r) {
				continue
			}
		}
		if !fromValues(object) {
			ignored := fmt.Errorf("range %q of the chart's values is ignored, since PortRange %s defines it otherwise; remove one of the two, or label the object %s=true", r.Name, object.Name, valuesLabel)
			k.events.Eventf(object.reference(), nil, corev1.EventTypeWarning, "ValuesIgnored", "ApplyRanges", "%s", ignored)
			err = errors.Join(err, ignored)
			continue
		}
		failed := k.saveRange(ctx, object, r)
		switch {
		case failed != nil:
			err = errors.Join(err, failed)
		case i >= 0:
			objects[i] = object
			k.events.Eventf(object.reference(), nil, corev1.EventTypeNormal, "SetFromValues", "ApplyRanges", "the spec was set from the chart's values, which define this range; change it there")
		default:
			objects = append(objects, object)
		}
	}
	for _, object := range objects {
		switch {
		case v.lists(object.rangeName()) || !fromValues(object) || object.DeletionTimestamp != nil:
		case v.prune:
			err = errors.Join(err, k.prune(ctx, object))
		case v.release:
			delete(object.Labels, valuesLabel)
			err = errors.Join(err, k.savePortRange(ctx, object))
		}
	}
	return objects, err
}

// prune deletes a PortRange. One that an uninstall has left gets its finalizer back first, or its range would stay.
func (k *keeper) prune(ctx context.Context, object *portRange) error {
	if object.owns() {
		if err := k.own(ctx, object); err != nil {
			return err
		}
	}
	err := k.writer.Delete(ctx, portRangeNamed(object.Name), kclient.Preconditions{UID: &object.UID})
	return kclient.IgnoreNotFound(err)
}

func (k *keeper) saveRange(ctx context.Context, object *portRange, r api.Range) (err error) {
	if r.Name == object.Name {
		r.Name = ""
	}
	object.Spec, err = json.Marshal(r)
	if err != nil {
		return err
	}
	return k.savePortRange(ctx, object)
}

// keepSources applies the values' named sources. It removes none, since a Pod may use any.
func (k *keeper) keepSources(ctx context.Context, v *values) error {
	if len(v.Sources) == 0 {
		return nil
	}
	_, err := k.admin.Apply(ctx, api.Apply{Sources: v.Sources})
	return err
}

// keepServices applies the values' service policies. It removes others only when the values change.
func (k *keeper) keepServices(ctx context.Context, v *values) error {
	prune := v.prune && v.version != k.pruned
	if len(v.Services) == 0 && !prune {
		return nil
	}
	_, err := k.admin.Apply(ctx, api.Apply{Services: v.Services, PruneServices: prune})
	if err == nil && prune {
		k.pruned = v.version
	}
	return err
}
