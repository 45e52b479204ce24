// Runs this bundle's golden pairs in an Android app, with ONNX Runtime. It has never run on a phone.
//
// build.gradle.kts:
//   android { packaging { jniLibs.useLegacyPackaging = true } }
//   implementation("com.microsoft.onnxruntime:onnxruntime-android:1.29.0")
//   implementation("com.qualcomm.qti:onnxruntime-android-qnn:2.7.0")
//   implementation("com.qualcomm.qti:qnn-runtime:2.51.0")
// AndroidManifest.xml, inside <application>:
//   <uses-native-library android:name="libcdsprpc.so" android:required="false"/>

import ai.onnxruntime.OnnxTensor
import ai.onnxruntime.OrtEnvironment
import ai.onnxruntime.OrtSession
import android.content.Context
import android.os.Build
import android.system.Os
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.nio.FloatBuffer
import java.nio.IntBuffer
import java.nio.LongBuffer
import org.json.JSONArray
import org.json.JSONObject

private const val PROVIDER = "QNNExecutionProvider"

private inline fun <reified T> JSONObject.list(key: String): List<T> =
    (optJSONArray(key) ?: JSONArray()).let { array -> List(array.length()) { array.get(it) as T } }

/** A golden tensor's values, in the wrapper's order. */
private fun golden(bundle: File, pair: JSONObject, port: JSONObject): DoubleArray {
    val file = File(bundle, pair.getJSONObject(port.getString("name")).getString("file"))
    val data = ByteBuffer.wrap(file.readBytes()).order(ByteOrder.LITTLE_ENDIAN)
    val shape = port.list<Int>("shape")
    val inward = port.getJSONObject("source").list<Int>("permutation").reversed()
    val encoding = port.optJSONObject("encoding")
    return DoubleArray(shape.fold(1, Int::times)) { index ->
        var (rest, at) = index to 0
        for (axis in inward) {
            at += rest % shape[axis] * shape.drop(axis + 1).fold(1, Int::times)
            rest /= shape[axis]
        }
        val stored = when (port.getString("dtype")) {
            "uint16" -> (data.getShort(2 * at).toInt() and 0xffff).toDouble()
            "float16" -> android.util.Half.toFloat(data.getShort(2 * at)).toDouble()
            "int32" -> data.getInt(4 * at).toDouble()
            else -> (data.get(at).toInt() and 0xff).toDouble()
        }
        if (encoding == null) stored else (stored + encoding.getInt("offset")) * encoding.getDouble("scale")
    }
}

private fun tensor(environment: OrtEnvironment, source: JSONObject, x: DoubleArray): OnnxTensor {
    val shape = source.list<Int>("shape").map(Int::toLong).toLongArray()
    return when (val type = source.getString("dtype")) {
        "float32" -> OnnxTensor.createTensor(environment, FloatBuffer.wrap(FloatArray(x.size) { x[it].toFloat() }), shape)
        "int64" -> OnnxTensor.createTensor(environment, LongBuffer.wrap(LongArray(x.size) { x[it].toLong() }), shape)
        "int32" -> OnnxTensor.createTensor(environment, IntBuffer.wrap(IntArray(x.size) { x[it].toInt() }), shape)
        else -> error("This example takes no $type input.")
    }
}

/** Whether each float output is within 40 dB of the emulator's. `bundle` is the unpacked folder. Call it once. */
fun checkBundle(context: Context, bundle: File): Map<String, Boolean> {
    val libraries = context.applicationInfo.nativeLibraryDir
    Os.setenv("ADSP_LIBRARY_PATH", libraries, true)
    Os.setenv("ORT_DISABLE_TELEMETRY", "1", true)
    val environment = OrtEnvironment.getEnvironment()
    environment.registerExecutionProviderLibrary(PROVIDER, "$libraries/libonnxruntime_providers_qnn.so")
    val options = OrtSession.SessionOptions()
    val settings = mapOf("backend_type" to "htp", "htp_performance_mode" to "burst")
    options.addExecutionProvider(environment.epDevices.filter { it.epName == PROVIDER }, settings)

    val binaries = JSONObject(File(bundle, "manifest.json").readText()).list<JSONObject>("binaries")
        .filter { binary -> binary.list<String>("chips").any(Build.SOC_MODEL::startsWith) }
    check(binaries.isNotEmpty()) { "The bundle has no binary for ${Build.SOC_MODEL}." }
    val results = mutableMapOf<String, Boolean>()
    for (graph in binaries.filterNot { it.has("placement") }.flatMap { it.list<JSONObject>("graphs") }) {
        val (inputs, outputs) = listOf("inputs", "outputs").map { side ->
            val pair = graph.getJSONObject("golden").getJSONObject(side)
            graph.list<JSONObject>(side).map { it.getJSONObject("source") to golden(bundle, pair, it) }
        }
        val feed = inputs.associate { (source, x) -> source.getString("name") to tensor(environment, source, x) }
        environment.createSession(File(bundle, graph.getString("wrapper")).path, options).use { session ->
            session.run(feed).use { found ->
                for ((source, wanted) in outputs) {
                    val values = (found.get(source.getString("name")).get() as OnnxTensor).floatBuffer ?: continue
                    val noise = wanted.indices.sumOf { Math.pow(wanted[it] - values.get(it), 2.0) }
                    results["${graph.getString("wrapper")} ${source.getString("name")}"] =
                        noise <= wanted.sumOf { it * it } / 1e4
                }
            }
        }
        feed.values.forEach(OnnxTensor::close)
    }
    return results
}
