package adapter

import (
	"context"

	registration "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	policies "k8s.io/client-go/applyconfigurations/admissionregistration/v1"
	applymeta "k8s.io/client-go/applyconfigurations/meta/v1"
	kclient "sigs.k8s.io/controller-runtime/pkg/client"
)

// maxMarked is about how many Pods of a namespace get waitingLabel. In an outage,
// each of them adds to the API server's work for every binding, so thousands
// would stall it. The others may then be bound, and their hold keeps them from starting.
const maxMarked = 100

// mayMark reports whether another Pod of a namespace can get waitingLabel.
func (a *Adapter) mayMark(ctx context.Context, namespace string) bool {
	var marked corev1.PodList
	err := a.cache.List(ctx, &marked, kclient.InNamespace(namespace), kclient.MatchingFields{markIndex: "true"}, kclient.UnsafeDisableDeepCopy)
	return err != nil || len(marked.Items) < maxMarked
}

// applyPolicy has the API server itself refuse to bind a Pod that waits for
// ports, unless berth-kube has seen the binding. The binding webhook can then
// be skipped while it is down, and ordinary Pods start.
//
// A Binding does not have its Pod's labels, so the Pods are the policy's
// parameters, and it is evaluated once for each. To keep that cheap, it does
// not apply to a Binding that the webhook has labelled, a Pod is a parameter
// only until shortly after it is bound, and maxMarked limits their number.
func (a *Adapter) applyPolicy(ctx context.Context) error {
	// An uninstall removes the webhook configuration, and with it these.
	var parent registration.ValidatingWebhookConfiguration
	if err := a.live.Get(ctx, types.NamespacedName{Name: ownName}, &parent); err != nil {
		return err
	}
	owner := applymeta.OwnerReference().WithAPIVersion(registration.SchemeGroupVersion.String()).
		WithKind("ValidatingWebhookConfiguration").WithName(ownName).WithUID(parent.UID)

	bindings := policies.NamedRuleWithOperations().WithAPIGroups("").WithAPIVersions("v1").
		WithOperations(registration.Create).WithResources("pods/binding", "bindings")
	// The selectors below leave only the bindings that are to be refused.
	check := policies.Validation().WithExpression("false").
		WithMessage("this Pod needs host ports from Berth, and berth-kube did not answer; it is bound once berth-kube runs again")
	policy := policies.ValidatingAdmissionPolicy(ownName).WithOwnerReferences(owner).WithSpec(policies.ValidatingAdmissionPolicySpec().
		WithFailurePolicy(registration.Fail).
		WithParamKind(policies.ParamKind().WithAPIVersion("v1").WithKind(string(kindPod))).
		WithMatchConstraints(policies.MatchResources().WithResourceRules(bindings)).
		WithMatchConditions(policies.MatchCondition().WithName("this-pod").WithExpression("params.metadata.name == object.metadata.name")).
		WithValidations(check))

	enabled := applymeta.LabelSelector().WithMatchLabels(map[string]string{enabledLabel: "true"})
	unchecked := applymeta.LabelSelector().WithMatchExpressions(applymeta.LabelSelectorRequirement().WithKey(checkedLabel).WithOperator(metav1.LabelSelectorOpDoesNotExist))
	waiting := applymeta.LabelSelector().WithMatchLabels(map[string]string{waitingLabel: "true"})
	binding := policies.ValidatingAdmissionPolicyBinding(ownName).WithOwnerReferences(owner).WithSpec(policies.ValidatingAdmissionPolicyBindingSpec().
		WithPolicyName(ownName).
		WithValidationActions(registration.Deny).
		WithParamRef(policies.ParamRef().WithSelector(waiting).WithParameterNotFoundAction(registration.AllowAction)).
		WithMatchResources(policies.MatchResources().WithNamespaceSelector(enabled).WithObjectSelector(unchecked)))

	if err := a.writer.Apply(ctx, policy, kclient.FieldOwner(ownName), kclient.ForceOwnership); err != nil {
		return err
	}
	return a.writer.Apply(ctx, binding, kclient.FieldOwner(ownName), kclient.ForceOwnership)
}
