//go:build e2e && linux

// Package kube_test runs berth-kube and the chart against Kubernetes's own programs.
package kube_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/testkit/lab"
)

const (
	apiServer = "https://127.0.0.1:443"
	// serviceAddress is where Pods look for the API server.
	serviceAddress = "10.96.0.1"
	// controlAddress is that of a control plane whose nodes are other hosts.
	controlAddress = "10.0.0.10"
)

// cluster is a control plane in a network namespace of its own.
type cluster struct {
	*lab.Host
	core       typed.CoreV1Interface
	scheduler  *lab.Process
	dir        string
	kubeconfig string
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (c *cluster) write(t testing.TB, name, content string) string {
	t.Helper()
	file := filepath.Join(c.dir, name)
	must(t, os.MkdirAll(filepath.Dir(file), 0o755))
	must(t, os.WriteFile(file, []byte(content), 0o755))
	return file
}

func (c *cluster) writeKubeconfig(t testing.TB, name, token string) string {
	return c.write(t, name, fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "test",
"clusters": [{"name": "test", "cluster": {"server": %q, "certificate-authority": "ca.crt"}}],
"users": [{"name": "test", "user": {"token": %q}}],
"contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}]}`, apiServer, token))
}

func startCluster(t testing.TB, h *lab.Host) *cluster {
	c := &cluster{Host: h, dir: t.TempDir()}
	ca, err := pki.NewCA("test", time.Now(), time.Hour, nil)
	must(t, err)
	pair, err := ca.IssueServer([]string{"127.0.0.1", serviceAddress, controlAddress}, time.Now(), time.Hour)
	must(t, err)
	caFile, cert, key := c.write(t, "ca.crt", string(ca.Cert)), c.write(t, "tls.crt", string(pair.Cert)), c.write(t, "tls.key", string(pair.Key))
	c.kubeconfig = c.writeKubeconfig(t, "admin.kubeconfig", "admin")
	// Helm and kubectl keep their plugins and caches with the test.
	h.Env = append(h.Env, "KUBECONFIG="+c.kubeconfig, "HOME="+c.dir, "XDG_DATA_HOME=", "XDG_CACHE_HOME=", "XDG_CONFIG_HOME=")

	h.Start(lab.Peer(t, "etcd"), "--data-dir="+filepath.Join(c.dir, "etcd"), "--listen-client-urls=http://0.0.0.0:2379", "--advertise-client-urls=http://127.0.0.1:2379")
	h.Start(lab.Peer(t, "kube-apiserver"), "--etcd-servers=http://127.0.0.1:2379", "--secure-port=443", "--advertise-address=10.99.0.1",
		"--tls-cert-file="+cert, "--tls-private-key-file="+key, "--authorization-mode=RBAC",
		"--token-auth-file="+c.write(t, "tokens.csv", "admin,admin,admin,system:masters\n"),
		"--service-account-issuer=https://test", "--service-account-key-file="+cert, "--service-account-signing-key-file="+key,
		"--service-cluster-ip-range=10.96.0.0/24", "--endpoint-reconciler-type=none", "--enable-aggregator-routing",
		"--disable-admission-plugins=TaintNodesByCondition", "--kubelet-preferred-address-types=InternalIP")
	c.core, err = typed.NewForConfig(&rest.Config{
		Host: apiServer, BearerToken: "admin", TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert}, Dial: h.Dial, QPS: -1, WarningHandler: rest.NoWarnings{},
	})
	must(t, err)
	lab.Eventually(t, "the API server", func() error { return c.core.RESTClient().Get().AbsPath("/readyz").Do(t.Context()).Error() })

	c.startScheduler(t)
	h.Start(lab.Peer(t, "kube-controller-manager"), "--kubeconfig="+c.kubeconfig, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200",
		"--flex-volume-plugin-dir="+filepath.Join(c.dir, "volumes"), "--root-ca-file="+caFile,
		"--controllers=deployment,replicaset,statefulset,daemonset,job,disruption,endpointslice,serviceaccount,garbagecollector,resourcequota,namespace,persistentvolume-binder,root-ca-cert-publisher")
	return c
}

func (c *cluster) startScheduler(t testing.TB, flags ...string) {
	c.scheduler = c.Start(lab.Peer(t, "kube-scheduler"), append(flags, "--kubeconfig="+c.kubeconfig, "--leader-elect=false", "--secure-port=0")...)
}

// try runs kubectl or helm, with arguments that are separated by spaces.
func (c *cluster) try(t testing.TB, input, command string) (string, error) {
	args := strings.Fields(command)
	cmd := c.Command(lab.Peer(t, args[0]), args[1:]...)
	cmd.Stdin = strings.NewReader(input)
	return c.OutputCmd(cmd)
}

func (c *cluster) run(t testing.TB, input, command string) string {
	t.Helper()
	out, err := c.try(t, input, command)
	must(t, err)
	return out
}

func chartDir(t testing.TB) string { return filepath.Join(lab.Root(t), "deploy", "helm", "berth") }

// addNamespace makes a namespace, and waits until it takes Pods.
func (c *cluster) addNamespace(t testing.TB, name string, labels map[string]string) {
	t.Helper()
	_, err := c.core.Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}}, metav1.CreateOptions{})
	must(t, err)
	lab.Eventually(t, "the namespace's service account", func() error {
		_, err := c.core.ServiceAccounts(name).Get(t.Context(), "default", metav1.GetOptions{})
		return err
	})
}

func optedIn() map[string]string { return map[string]string{"berth.dev/enabled": "true"} }

// awaitBound waits until exactly this many Pods of a namespace have a node, and returns them.
func (c *cluster) awaitBound(t testing.TB, namespace string, count int) (bound []corev1.Pod) {
	t.Helper()
	lab.Eventually(t, "Pods to be bound", func() error {
		list, err := c.core.Pods(namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "spec.nodeName!="})
		if err != nil {
			return err
		}
		bound = list.Items
		return equal(len(bound), count)
	})
	return bound
}

// awaitEvent waits for an Event on an object whose reason and message contain the text.
func (c *cluster) awaitEvent(t testing.TB, namespace, name, text string) {
	t.Helper()
	lab.Eventually(t, "an Event that says "+text, func() error {
		list, err := c.core.Events(namespace).List(t.Context(), metav1.ListOptions{FieldSelector: "involvedObject.name=" + name})
		if err != nil {
			return err
		}
		var all strings.Builder
		for _, e := range list.Items {
			fmt.Fprintf(&all, "%s: %s\n", e.Reason, e.Message)
		}
		return contains(all.String(), text)
	})
}

// awaitOutput waits until a command succeeds, and prints the text.
func (c *cluster) awaitOutput(t testing.TB, command, text string) {
	t.Helper()
	lab.Eventually(t, command, func() error {
		out, err := c.try(t, "", command)
		if err != nil {
			return err
		}
		return contains(out, text)
	})
}

func (c *cluster) scrape(t testing.TB, url string) string {
	t.Helper()
	reply, err := (&http.Client{Transport: c.Transport()}).Get(url)
	must(t, err)
	defer func() { _ = reply.Body.Close() }()
	body, err := io.ReadAll(reply.Body)
	must(t, err)
	return string(body)
}

func equal[T comparable](got, want T) error {
	if got != want {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}

func contains(text, part string) error {
	if !strings.Contains(text, part) {
		return fmt.Errorf("%q is not in:\n%s", part, text)
	}
	return nil
}

func refused(t testing.TB, err error, why string) {
	t.Helper()
	must(t, contains(fmt.Sprint(err), why))
}
