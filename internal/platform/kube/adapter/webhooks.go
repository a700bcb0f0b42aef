package adapter

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	registration "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/ports"
)

const webhookTimeoutSeconds = 10

// hook is one admission webhook.
type hook struct {
	// name is the first part of its path, and of its name in Kubernetes.
	name     string
	handle   admission.HandlerFunc
	mutating bool
	rules    []registration.RuleWithOperations
	// when is a CEL expression. The API server evaluates it, so a request that
	// it spares the webhook goes through even while the adapter is down.
	when string
	// claims is set if the webhook has effects outside the request.
	claims bool
	// optional is set if the API server may go on without an answer.
	optional bool
}

// key ends the webhook's path, and so tells the API server from any Pod that can
// reach the port. A client certificate would do better, but on a managed cluster
// the API server cannot be given one. Each webhook has its own key, since the
// API server quotes the path to whoever's request it could not pass on.
func (h hook) key(ca *pki.CA) string {
	mac := hmac.New(sha256.New, ca.Key)
	mac.Write([]byte("webhook " + h.name))
	return hex.EncodeToString(mac.Sum(nil)[:16])
}

func rule(group, version string, resources []string, operations ...registration.OperationType) registration.RuleWithOperations {
	return registration.RuleWithOperations{Operations: operations, Rule: registration.Rule{
		APIGroups: []string{group}, APIVersions: []string{version}, Resources: resources, Scope: new(registration.NamespacedScope),
	}}
}

// inGrantableRange returns a CEL condition on the container port p, which holds
// for the hostPorts that Berth might give to a claim. It may hold for more.
func (a *Adapter) inGrantableRange() string {
	const maxSpans = 32
	all, err := a.mirror.allRanges()
	var spans []api.Span
	for _, r := range all {
		if ports.CheckGrantable(r) == nil {
			spans = append(spans, r.Ports...)
		}
	}
	spans = api.MergeSpans(spans...)
	if err != nil {
		spans = []api.Span{{First: 1, Last: api.MaxPort}}
	} else if len(spans) > maxSpans {
		spans = []api.Span{{First: spans[0].First, Last: spans[len(spans)-1].Last}}
	}
	conditions := []string{"false"}
	for _, s := range spans {
		conditions = append(conditions, fmt.Sprintf("p.hostPort >= %d && p.hostPort <= %d", s.First, s.Last))
	}
	return strings.Join(conditions, " || ")
}

// hooks lists the webhooks.
func (a *Adapter) hooks() []hook {
	const (
		annotated = `object.metadata.?annotations.orValue({}).exists(k, k.contains('berth.dev/'))`
		held      = `object.spec.?volumes.orValue([]).exists(v, v.name == '` + holdVolume + `')`
		hostPorts = `object.spec.?%s.orValue([]).exists(c, c.?ports.orValue([]).exists(p, p.?hostPort.orValue(0) != 0 && (%s)))`
		altered   = `%s.metadata.?annotations.orValue({}).exists(k, k.contains('berth.dev/') && %[1]s.metadata.?annotations[?k] != %s.metadata.?annotations[?k])`
		differs   = `oldObject == null || object.%s != oldObject.%[1]s`
		aliased   = `object.?spec.?template.?metadata.?annotations[?'` + kube.AliasAnnotation + `'].hasValue()`
		repeats   = `object.?spec.?template.?spec.?%s.orValue([]).exists(c, c.?ports.orValue([]).exists(p, ` +
			`!c.ports.exists_one(q, q.?containerPort == p.?containerPort && q.?protocol.orValue('TCP') == p.?protocol.orValue('TCP'))))`
	)
	either := func(conditions ...string) string { return strings.Join(conditions, " || ") }
	anyHostPort := func(condition string) string {
		return either(fmt.Sprintf(hostPorts, "containers", condition), fmt.Sprintf(hostPorts, "initContainers", condition))
	}
	needsBerth := either(annotated, held, anyHostPort(a.inGrantableRange()))
	type rules = []registration.RuleWithOperations
	create, update := registration.Create, registration.Update
	return []hook{{
		name: "pods", handle: a.admitPod, mutating: true,
		rules: rules{rule("", "v1", []string{"pods"}, create)},
		when:  needsBerth,
	}, {
		// A range may be newer than the condition above.
		name: "host-ports", handle: a.admitPod, mutating: true, optional: true,
		rules: rules{rule("", "v1", []string{"pods"}, create)},
		when:  fmt.Sprintf("(%s) && !(%s)", anyHostPort("true"), needsBerth),
	}, {
		// A Binding does not say what its Pod needs. One that needs Berth has a hold.
		name: "bindings", handle: a.admitBinding, mutating: true, claims: true, optional: true,
		rules: rules{rule("", "v1", []string{"pods/binding", "bindings"}, create)},
	}, {
		name: "rollouts", handle: admitRollout, mutating: true,
		rules: rules{rule("argoproj.io", "v1alpha1", []string{"rollouts"}, create, update)},
		when: fmt.Sprintf("(%s) && (%s)",
			either(fmt.Sprintf(differs, "?spec.?template"), fmt.Sprintf(differs, "metadata.?annotations[?'"+corev1.LastAppliedConfigAnnotation+"']")),
			either(aliased, fmt.Sprintf(repeats, "containers"), fmt.Sprintf(repeats, "initContainers"))),
	}, {
		name: "annotations", handle: protectAnnotations,
		rules: rules{rule("", "v1", []string{"pods"}, update)},
		when:  either(fmt.Sprintf(altered, "object", "oldObject"), fmt.Sprintf(altered, "oldObject", "object")),
	}, {
		name: "agones", handle: a.checkAgones, optional: true,
		rules: rules{rule(agonesGroup, "v1", []string{"gameservers"}, create), rule(agonesGroup, "v1", []string{"fleets"}, create, update)},
		when:  fmt.Sprintf(differs, "?spec.?template.?spec.?ports"),
	}}
}

// describeHook spells out every default, so that an unchanged webhook compares equal.
func (a *Adapter) describeHook(h hook, ca *pki.CA) registration.ValidatingWebhook {
	w := registration.ValidatingWebhook{
		Name:         h.name + ".berth.dev",
		ClientConfig: registration.WebhookClientConfig{CABundle: ca.Cert},
		Rules:        h.rules,
		// Berth's own namespace stays out even if it is labelled, or Berth could never start again.
		NamespaceSelector: &metav1.LabelSelector{
			MatchLabels:      map[string]string{enabledLabel: "true"},
			MatchExpressions: []metav1.LabelSelectorRequirement{{Key: corev1.LabelMetadataName, Operator: metav1.LabelSelectorOpNotIn, Values: []string{a.namespace}}},
		},
		ObjectSelector:          &metav1.LabelSelector{},
		FailurePolicy:           new(registration.Fail),
		MatchPolicy:             new(registration.Equivalent),
		SideEffects:             new(registration.SideEffectClassNone),
		TimeoutSeconds:          new(int32(webhookTimeoutSeconds)),
		AdmissionReviewVersions: []string{"v1"},
	}
	if a.webhookURL != nil {
		w.ClientConfig.URL = new(a.webhookURL.JoinPath(h.name, h.key(ca)).String())
	} else {
		w.ClientConfig.Service = &registration.ServiceReference{Namespace: a.namespace, Name: ownName, Path: new("/" + h.name + "/" + h.key(ca)), Port: new(int32(443))}
	}
	if h.when != "" {
		w.MatchConditions = []registration.MatchCondition{{Name: "concerns-berth", Expression: h.when}}
	}
	if h.optional {
		w.FailurePolicy = new(registration.Ignore)
	}
	if h.claims {
		w.SideEffects = new(registration.SideEffectClassNoneOnDryRun)
	}
	return w
}

func asMutating(w registration.ValidatingWebhook, h hook) registration.MutatingWebhook {
	// Another webhook may add a container, which needs the ports too.
	again := registration.IfNeededReinvocationPolicy
	if h.claims {
		again = registration.NeverReinvocationPolicy
	}
	return registration.MutatingWebhook{
		Name: w.Name, ClientConfig: w.ClientConfig, Rules: w.Rules, NamespaceSelector: w.NamespaceSelector, ObjectSelector: w.ObjectSelector,
		FailurePolicy: w.FailurePolicy, MatchPolicy: w.MatchPolicy, SideEffects: w.SideEffects, TimeoutSeconds: w.TimeoutSeconds,
		AdmissionReviewVersions: w.AdmissionReviewVersions, MatchConditions: w.MatchConditions, ReinvocationPolicy: &again,
	}
}

// register writes the webhooks into their two configurations.
func (a *Adapter) register(ctx context.Context, ca *pki.CA) error {
	var mutating []registration.MutatingWebhook
	var validating []registration.ValidatingWebhook
	for _, h := range a.hooks() {
		if w := a.describeHook(h, ca); h.mutating {
			mutating = append(mutating, asMutating(w, h))
		} else {
			validating = append(validating, w)
		}
	}
	m := &registration.MutatingWebhookConfiguration{ObjectMeta: metav1.ObjectMeta{Name: ownName}}
	v := &registration.ValidatingWebhookConfiguration{ObjectMeta: metav1.ObjectMeta{Name: ownName}}
	err := errors.Join(
		a.ensure(ctx, v, func() error { keepSelectors(&v.ObjectMeta); v.Webhooks = validating; return nil }),
		a.ensure(ctx, m, func() error { keepSelectors(&m.ObjectMeta); m.Webhooks = mutating; return nil }),
	)
	if err != nil {
		return fmt.Errorf("registering the webhooks: %w", err)
	}
	return nil
}

// keepSelectors tells AKS to leave the webhooks' namespace selectors alone. It would
// add terms to them, and it and the adapter would undo each other's work without end.
func keepSelectors(configuration *metav1.ObjectMeta) {
	metav1.SetMetaDataAnnotation(configuration, "admissions.enforcer/disabled", "true")
}

// ensure reads an object, edits it, and writes it if that changed it. The chart
// makes each such object empty, so that the adapter needs no right to create
// any, and an uninstall removes them. Without the chart it is created here.
func (a *Adapter) ensure(ctx context.Context, object kclient.Object, edit func() error) error {
	raced := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	return retry.OnError(retry.DefaultBackoff, raced, func() error {
		_, err := controllerutil.CreateOrUpdate(ctx, a.writer, object, edit)
		return err
	})
}
