//go:build e2e && linux

package kube_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

// site is a cluster whose nodes have no kubelet. The chart is installed for its
// RBAC, and Berth's programs run beside the control plane.
type site struct {
	*cluster
	berth  *client.Client
	server *lab.Process
	// adapter is the replica that was started last.
	adapter    *lab.Process
	program    string
	adapterEnv []string
}

const defaultStorageClass = `
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: standard, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: kubernetes.io/no-provisioner
`

func startSite(t testing.TB, nodes int, ranges string) *site {
	s := &site{cluster: startCluster(t, lab.NewHost(t, "control")), program: lab.Build(t, "./cmd/berth")}
	// Berth's own namespace is labelled to show that this changes nothing.
	s.addNamespace(t, "berth", optedIn())
	install := "helm install berth " + chartDir(t) + " -n berth --set agent.enabled=false"
	_, err := s.try(t, "", install)
	refused(t, err, "no default StorageClass")
	s.run(t, defaultStorageClass, "kubectl create -f -")
	s.run(t, "", install)
	account := s.run(t, "", "kubectl -n berth create token berth-kube")

	s.write(t, "admin.token", "secret-of-the-admin")
	s.berth, err = client.New(client.Config{Token: "secret-of-the-admin", Transport: s.Transport()})
	must(t, err)
	s.startServer(t, "data")
	s.admin("apply", "-f", s.write(t, "berth.yaml", ranges))
	s.adapterEnv = []string{
		"KUBECONFIG=" + s.writeKubeconfig(t, "adapter.kubeconfig", strings.TrimSpace(account)),
		"BERTH_TOKEN_FILE=" + s.write(t, "kube.token", strings.Repeat("k", api.MinSecret)),
	}
	s.write(t, "agent.token", strings.Repeat("a", api.MinSecret))
	for i := 1; i <= nodes; i++ {
		s.addNode(t, i)
	}
	return s
}

func (s *site) startServer(t testing.TB, data string) {
	s.server = s.Start(s.program, "server", "--data", filepath.Join(s.dir, data), "--token-file", filepath.Join(s.dir, "admin.token"))
	s.server.Await("msg=ready")
	_, err := s.berth.Info(t.Context())
	must(t, err)
}

func (s *site) admin(args ...string) string {
	return s.Run(s.program, append(args, "--token-file", filepath.Join(s.dir, "admin.token"))...)
}

// webhookAddress is where the API server calls the webhooks.
const webhookAddress = "127.0.0.1:9443"

func (s *site) startAdapter(t testing.TB, listen string, flags ...string) *lab.Process {
	cmd := s.Command(lab.Build(t, "./cmd/berth-kube"), append(flags, "--webhook-listen", listen, "--webhook-url", "https://"+webhookAddress,
		"--admin-token-file", filepath.Join(s.dir, "admin.token"), "--keep-own-token", "--config-map", "berth", "--agent-token-file", filepath.Join(s.dir, "agent.token"))...)
	cmd.Env = append(cmd.Env, s.adapterEnv...)
	s.adapter = s.StartCmd(cmd)
	s.adapter.Await("msg=ready")
	return s.adapter
}

// balance stands in for a Service: each connection goes to the next replica that answers.
func (s *site) balance(replicas ...string) {
	listener := s.Listen("tcp", webhookAddress)
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	go func() {
		for turn := 0; ; turn++ {
			front, err := listener.Accept()
			if err != nil {
				return
			}
			var back net.Conn
			for i := 0; back == nil && i < len(replicas); i++ {
				back, _ = s.Dial(context.Background(), "tcp", replicas[(turn+i)%len(replicas)])
			}
			if back == nil {
				_ = front.Close()
				continue
			}
			go pipe(front, back)
			go pipe(back, front)
		}
	}()
}

// addNode makes node nI, with the addresses 10.0.0.I and 203.0.113.I.
func (s *site) addNode(t testing.TB, i int, taints ...corev1.Taint) {
	name := fmt.Sprint("n", i)
	room := corev1.ResourceList{"cpu": resource.MustParse("64"), "memory": resource.MustParse("64Gi"), "pods": resource.MustParse("1000")}
	_, err := s.core.Nodes().Create(t.Context(), &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name, corev1.LabelOSStable: "linux"}},
		Spec:       corev1.NodeSpec{Taints: taints},
		Status: corev1.NodeStatus{
			Capacity: room, Allocatable: room,
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
			Addresses:  []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: fmt.Sprint("10.0.0.", i)}, {Type: corev1.NodeExternalIP, Address: fmt.Sprint("203.0.113.", i)}},
		},
	}, metav1.CreateOptions{})
	must(t, err)
}

// awaitCapacity waits until a node advertises a range, or with "" does not.
func (s *site) awaitCapacity(t testing.TB, node, name, want string) {
	t.Helper()
	lab.Eventually(t, "the capacity of "+name+" on "+node, func() error {
		n, err := s.core.Nodes().Get(t.Context(), node, metav1.GetOptions{})
		if err != nil {
			return err
		}
		got := ""
		if amount, ok := n.Status.Allocatable[corev1.ResourceName("range.berth.dev/"+name)]; ok {
			got = fmt.Sprint(amount.Value())
		}
		return equal(got, want)
	})
}

// newPod returns a Pod with one container, and ports given as on a command line.
func newPod(namespace, name string, ports ...string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: map[string]string{"app": "web"}, Annotations: map[string]string{}},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "none"}}, TerminationGracePeriodSeconds: new(int64(0))},
	}
	for _, port := range ports {
		name, options, _ := strings.Cut(port, ",")
		pod.Annotations["ports.berth.dev/"+name] = options
	}
	return pod
}

func on(node string, pod *corev1.Pod) *corev1.Pod {
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node}
	return pod
}

func withHostPort(number int32, pod *corev1.Pod) *corev1.Pod {
	pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: 80, HostPort: number}}
	return pod
}

func (s *site) tryCreate(t testing.TB, pod *corev1.Pod, dryRun ...string) (*corev1.Pod, error) {
	return s.core.Pods(pod.Namespace).Create(t.Context(), pod, metav1.CreateOptions{DryRun: dryRun})
}

func (s *site) create(t testing.TB, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	made, err := s.tryCreate(t, pod)
	must(t, err)
	return made
}

// schedule makes a Pod, and returns it once it is bound.
func (s *site) schedule(t testing.TB, pod *corev1.Pod) *corev1.Pod {
	t.Helper()
	return s.awaitNode(t, s.create(t, pod))
}

func (s *site) awaitNode(t testing.TB, pod *corev1.Pod) (bound *corev1.Pod) {
	t.Helper()
	lab.Eventually(t, pod.Name+" to be bound", func() (err error) {
		if bound, err = s.core.Pods(pod.Namespace).Get(t.Context(), pod.Name, metav1.GetOptions{}); err == nil && bound.Spec.NodeName == "" {
			err = fmt.Errorf("it is not: %v", bound.Status.Conditions)
		}
		return err
	})
	return bound
}

func (s *site) remove(t testing.TB, pod *corev1.Pod) {
	t.Helper()
	must(t, s.core.Pods(pod.Namespace).Delete(t.Context(), pod.Name, metav1.DeleteOptions{}))
}

func (s *site) patch(t testing.TB, pod *corev1.Pod, patch string, subresource ...string) error {
	_, err := s.core.Pods(pod.Namespace).Patch(t.Context(), pod.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	return err
}

// setStatus does what a kubelet would.
func (s *site) setStatus(t testing.TB, pod *corev1.Pod, address string, ready corev1.ConditionStatus) {
	t.Helper()
	patch := fmt.Appendf(nil, `{"status": {"phase": "Running", "podIP": %q, "podIPs": [{"ip": %[1]q}, {"$patch": "replace"}], "conditions": [{"type": "Ready", "status": %q}]}}`, address, ready)
	_, err := s.core.Pods(pod.Namespace).Patch(t.Context(), pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
	must(t, err)
}

func (s *site) claims(t testing.TB, namespace string) []api.Claim {
	t.Helper()
	all, err := s.berth.Claims(t.Context(), api.ClaimFilter{})
	must(t, err)
	return slices.DeleteFunc(all, func(c api.Claim) bool { return c.Labels["berth.dev/namespace"] != namespace })
}

// awaitClaims waits until a namespace's claims read "OBJECT NODE PORT/PROTOCOL... [to ADDRESS] [ready]".
func (s *site) awaitClaims(t testing.TB, namespace string, want ...string) {
	t.Helper()
	lab.Eventually(t, "the claims of "+namespace, func() error {
		var got []string
		for _, c := range s.claims(t, namespace) {
			line := c.Labels["berth.dev/name"] + " " + c.Node
			for _, p := range c.Ports {
				line += fmt.Sprintf(" %s/%s", p.Span(), p.Protocol)
			}
			if c.Forwarded() {
				line += " to " + c.TargetAddress.String()
			}
			if c.IsReady() {
				line += " ready"
			}
			got = append(got, line)
		}
		return equal(strings.Join(slices.Sorted(slices.Values(got)), "; "), strings.Join(slices.Sorted(slices.Values(want)), "; "))
	})
}

func (s *site) awaitEndpoints(t testing.TB, service string, want ...string) {
	t.Helper()
	lab.Eventually(t, "the endpoints of "+service, func() error {
		found, err := s.berth.Service(t.Context(), service, client.ServiceOptions{})
		if err != nil && api.CodeOf(err) != api.CodeNotFound {
			return err
		}
		var got []string
		for _, e := range found.Endpoints {
			got = append(got, fmt.Sprintf("%s %s:%d/%s", e.Name, e.Address, e.Port, e.Protocol))
		}
		return equal(strings.Join(slices.Sorted(slices.Values(got)), "; "), strings.Join(want, "; "))
	})
}

func number(pod *corev1.Pod, port string) string { return pod.Annotations["host-port.berth.dev/"+port] }
